data:
  train: tinyshakespeare/input.txt
  validation: {rows: [1, 800]}  # Not the end, which would take away the opening of a play that goes on in the test part.
  test: 0.1
  tokens: chars
model: {cell: lstm, head: language}
