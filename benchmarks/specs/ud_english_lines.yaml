data:
  train: ud_english_lines/en_lines-ud-train.conllu.gz
  validation: ud_english_lines/en_lines-ud-dev.conllu
  test: ud_english_lines/en_lines-ud-test.conllu
model: {cell: lstm, bidirectional: true, depth: 2, residual: true, head: tag}
train: {adversarial: 0.1, epochs: 30}
