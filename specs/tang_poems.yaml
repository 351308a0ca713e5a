# Learns poems of the Tang dynasty a character at a time. Then: rnnbuild sample --prompt 明月 --length 50
data:
  train: data/tang_poems/poems.txt.gz
  tokens: chars
model:
  cell: lstm
  head: language
