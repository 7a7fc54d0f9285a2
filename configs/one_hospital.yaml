# For scans from one hospital, or diseases that are not opacities: DINOv2 and texture describe the
# lungs, into a logistic regression. docs/reference/recipes.md has the reasons.
model:
  backbone:
    name: vit_small_patch14_dinov2
    frozen: true
    region: lung_box
    mask: unet
    size: 224
    pooling: lungs
    stages: [3, 5, 7, 9]
  branches:
    lesions:  # the same pass of DINOv2
      name: vit_small_patch14_dinov2
      frozen: true
      region: lung_box
      mask: unet
      size: 224
      pooling: lesions
      stages: [7, 9]
      weight: 0.25
    texture: {weight: 0.5}
  head:
    kind: logistic
data:
  canvas: {size: 448}  # so that lungs which fill half of a slice keep their fine texture
