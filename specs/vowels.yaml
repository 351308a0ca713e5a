# Which of nine people spoke? Each example is 7 to 29 steps of 12 speech coefficients.
data:
  train: data/japanese_vowels/JapaneseVowels_TRAIN.ts.gz
  test: data/japanese_vowels/JapaneseVowels_TEST.ts.gz
model:
  cell: lstm
  gates: {peephole: true}
  bidirectional: true
  head: classify
train:
  clipnorm: 1.0
