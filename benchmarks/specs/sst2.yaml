data:
  train: sst2/stsa.binary.train
  validation: sst2/stsa.binary.dev
  test: sst2/stsa.binary.test
model: {cell: lstm, bidirectional: true, head: classify}
