# A U-Net's lesions, five descriptors and two CNNs' logits, selected by entropy, into boosted trees.
model:
  segmenter: unet.yaml
  backbone: {name: resnet101, frozen: true, pooling: logits, keep: 100}
  branches:
    inception: {name: inception_v3, frozen: true, pooling: logits, size: 299, keep: 100}
    nhr: {region: lesions, keep: 15}
    hog: {region: lesions, keep: 3935}
    sfta: {region: lesions, keep: 15}
    surf: {keep: 90}
    lbp: {}
  head:
    kind: adaboost
    trees: 30
    rate: 0.1
data:
  name: covid_ct
  published: {test: 0.1}
