# Texture inside the lungs, alone, into a logistic regression. It downloads nothing, and its
# features have names.
model:
  branches:
    texture: {}
  head:
    kind: logistic
data:
  canvas: {size: 448}  # so that lungs which fill half of a slice keep their fine texture
