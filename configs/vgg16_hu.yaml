# Hu moments beside VGG16, trained end to end. docs/reference/recipes.md has the reasons.
model:
  backbone:
    name: vgg16
  branches:
    hu: {}
  head:
    hidden: [100]
    dropout: 0.5
  augmentation:  # mild, as the flattened map keeps positions; a flip would negate the 7th moment
    flip: 0
    rotation: 5
    shift: 0.02
    zoom: 0.05
  optimizer:
    lr: 4.0e-4
    pretrained_lr: 1.0e-5
    patience: 10
data:
  canvas: {size: 224, fit: stretch}
  published: {test: 200, val: 0.1, balanced: true}
  batch_size: 32
trainer:
  max_epochs: 100
