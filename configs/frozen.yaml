# Overlay: train the head alone, over features that are computed once and cached.
model:
  backbone:
    frozen: true
  augmentation: null
