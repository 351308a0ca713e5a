data:
  train: ptb/ptb.train.txt.gz
  validation: ptb/ptb.valid.txt
  test: ptb/ptb.test.txt
  tokens: spaces
model: {cell: lstm, head: language}
