# COV-CAF: Norm-VGG16 is trained first, then fused with HOG and DAISY into a linear SVM.
model:
  backbone: {name: norm_vgg16, region: lung_box, mask: fuzzy}
  pretrain:
    hidden: []
    l2: 0.01
  branches:
    hog: {region: lungs, mask: fuzzy, size: 64, scaling: block, options: {pixels_per_cell: [4, 4]}}
    daisy: {region: lungs, mask: fuzzy, size: 64, options: {grid: [1, 2]}}
  head:
    kind: linear_svm
  optimizer:
    lr: 1.0e-3
    schedule: plateau
    factor: 0.2
    every: 3
    patience: null
data:
  canvas: {size: 180}
  published: {test: 0.1, val: 0.1}
trainer:
  max_epochs: 50
