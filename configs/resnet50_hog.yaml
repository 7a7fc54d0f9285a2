# HOG beside ResNet50, trained end to end.
model:
  backbone:
    name: resnet50
  branches:
    hog: {scaling: block}
  augmentation: {}
  optimizer:
    pretrained_lr: 1.0e-4
