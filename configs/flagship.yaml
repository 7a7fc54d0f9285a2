# For answers that hold at another hospital: DINOv2 and texture describe only what the built-in
# segmenter takes for lesions, into a logistic regression.
# docs/reference/recipes.md has the reasons.
model:
  backbone:
    name: vit_small_patch14_dinov2
    frozen: true
    region: lung_box
    mask: unet
    pooling: lesions
    stages: [7, 9]
  branches:
    lesion_map: {weight: 0.01}
    texture: {pooling: lesions, weight: 0.2}
  head:
    kind: logistic
    tolerance: 1
