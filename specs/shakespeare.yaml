# Learns Shakespeare a character at a time. Then: rnnbuild sample --prompt "Romeo."
data:
  train: data/shakespeare/plays.txt.gz
  tokens: chars
model:
  cell: lstm
  units: 256
  head: language
train:
  epochs: 5
