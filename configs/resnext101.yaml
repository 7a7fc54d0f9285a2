# Transfer learning: every layer of ResNeXt101 is fine-tuned on six augmented views an epoch.
model:
  backbone:
    name: resnext101_32x8d
    scaling: none
  head:
    hidden: []
  augmentation:
    flip: 0.5
    vertical_flip: 0.5
    rotation: [30, 70]
    shift: 0.1
    shear: 10
    perspective: 0.3
    brightness: 0.2
    contrast: 0.2
    auto: 0.2
    chance: 0.5
  optimizer:
    name: sgd
    lr: 0.01
    pretrained_lr: 0.01
    momentum: 0.9
    schedule: step
    factor: 0.1
    every: 9
    patience: 10
data:
  name: covid_ct
  canvas: {size: 224, fit: pad}
  published: {test: 0.1, val: 0.111}
  views: 6
  batch_size: 64
trainer:
  max_epochs: 300
