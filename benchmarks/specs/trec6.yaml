data:
  train: trec6/TREC.train
  validation: 0  # The settings were chosen by cross-validation on the training file.
  test: trec6/TREC.test
  encoding: latin-1
  labels: {"ABBR:*": ABBR, "DESC:*": DESC, "ENTY:*": ENTY, "HUM:*": HUM, "LOC:*": LOC, "NUM:*": NUM}
  lowercase: false
model: {cell: lstm, bidirectional: true, head: classify, token_dropout: 0.25}
train: {epochs: 10, adversarial: 0.12}
