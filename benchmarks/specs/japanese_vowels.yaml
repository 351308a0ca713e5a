data:
  train: japanese_vowels/JapaneseVowels_TRAIN.ts
  test: japanese_vowels/JapaneseVowels_TEST.ts
model: {cell: lstm, bidirectional: true, head: classify, units: 128, jitter: 0.4}
train: {weight_decay: 0.3, patience: 100}
