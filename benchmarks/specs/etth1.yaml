data:
  train: etth1/ETTh1.csv
  validation: {rows: [8641, 11520]}
  test: {rows: [11521, 14400]}
model:
  cell: gru
  head: {type: forecast, horizon: 96}
