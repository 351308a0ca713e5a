data:
  train: hapt_raw
  validation: 0
  test: {groups: ["12", "13", "14", "15"]}
  group: person
  target: activity
  window: 128
  stride: 16
  labels: {"0": null}
model: {cell: gru, units: 24, patch: 8, dropout: 0.1, head: classify}
train: {epochs: 25}  # These were chosen on three folds of the training people.
edge: {flash: 8 KiB, ram: 1 KiB, quantize: true, stream_functions: [step]}
