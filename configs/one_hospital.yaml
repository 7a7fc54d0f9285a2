# For scans from one hospital, or diseases that are not opacities: DINOv2 and DenseNet201 see the
# whole slice, with HOG, into an SVM. It fails at other hospitals; docs/flagship.md says why.
model:
  backbone:
    name: vit_small_patch14_dinov2
    frozen: true
    pooling: stages
    stages: [3, 5, 7]
    lung_pooling: true
    mask: fuzzy
  branches:
    densenet:
      name: densenet201
      frozen: true
      pooling: stages
      stages: [3]
      lung_pooling: true
      mask: fuzzy
      weight: 0.5
    hog: {weight: 0.2}
  head:
    kind: svm
    c: 10
    gamma: 0.25
