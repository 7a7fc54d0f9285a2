# VGG16 beside Hu moments, HOG and LBP, trained end to end.
model:
  backbone:
    name: vgg16
  branches:
    hu: {}
    hog: {scaling: block}
    lbp: {}
  augmentation: {}
data:
  published: {test: 200, val: 0.1, balanced: true}
