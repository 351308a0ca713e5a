data:
  train: conll2000/train.txt
  validation: 0.05
  test: conll2000/test.txt
  columns: [word, pos, chunk]
  text: word
  target: chunk
model: {cell: lstm, bidirectional: true, head: tag}
