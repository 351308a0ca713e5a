data:
  train: hapt_raw  # The benchmark turns this folder into one table.
  validation: 0  # One or two people are too few to choose an epoch by. The last one is kept.
  test: {groups: ["12", "13", "14", "15"]}
  group: person
  target: activity
  window: 128
  stride: 16
  # Unlabelled samples and the six transitions are 0 in that table.
  labels: {"0": null}
model: {cell: gru, bidirectional: true, head: classify}
