# A small CNN with Hu moments and LBP, on generated phantoms. It needs no download.
model:
  backbone:
    name: small_cnn
    pooling: avg
  branches:
    hu: {}
    lbp: {}
  head:
    hidden: [128]
  augmentation: {}
  optimizer:
    lr: 2.0e-3
    schedule: cosine
data:
  name: phantoms
  canvas: {size: 80}
trainer:
  max_epochs: 10
