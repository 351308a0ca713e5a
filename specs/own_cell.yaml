# The vowels again, with a cell that is written in the Python file beside this one.
data:
  train: data/japanese_vowels/JapaneseVowels_TRAIN.ts.gz
  test: data/japanese_vowels/JapaneseVowels_TEST.ts.gz
model:
  cell: own_cell.py:minimal_gated
  gates: {layer_norm: true}
  head: classify
