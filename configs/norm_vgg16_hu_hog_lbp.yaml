# Norm-VGG16 from scratch, beside Hu moments, HOG and LBP.
model:
  backbone:
    name: norm_vgg16
  branches:
    hu: {}
    hog: {scaling: block}
    lbp: {}
  head:
    hidden: []
    l2: 0.01
  augmentation: {}
  optimizer:
    lr: 1.0e-3
    schedule: plateau
    factor: 0.2
    every: 3
data:
  canvas: {size: 180}
  published: {test: 0.1, val: 0.1}
trainer:
  max_epochs: 50
