# VGG16 beside Hu moments, HOG and LBP, trained end to end.
model:
  backbone:
    name: vgg16
  branches:
    hu: {}
    hog: {scaling: block}
    lbp: {}
  augmentation:  # mild, as the flattened map keeps positions; a flip would negate the 7th moment
    flip: 0
    rotation: 5
    shift: 0.02
    zoom: 0.05
data:
  published: {test: 200, val: 0.1, balanced: true}
