data:
  train: waimai_10k/waimai_10k.csv
  validation: 0  # The settings were chosen by five-fold cross-validation on the training part.
  test: 0.1
  text: review
  target: label
model: {cell: gru, bidirectional: true, head: {type: classify, smoothing: 0.2}}
