# A learnable intensity window ahead of a CNN and three descriptors. Its gradient comes through
# all four branches.
model:
  window: {center: 0.5, width: 1.0}
  backbone:
    name: resnet18
  branches:
    hu: {}
    hog: {scaling: block}
    lbp: {}
  augmentation: {brightness: 0, contrast: 0}  # these would blur the grey levels that the window looks for
  optimizer:
    pretrained_lr: 1.0e-4
    window_lr: 2.0e-3
