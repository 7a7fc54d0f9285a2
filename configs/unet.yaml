# The entropy-ensemble paper's U-Net, from scratch, with a second output for the lungs.
task: segmentation
model:
  unet:
    depth: 3
    width: 64
    dropout: 0.5
  optimizer:
    name: sgd
    lr: 1.0e-3
    momentum: 0.9
    patience: null
data:
  name: lesions
  batch_size: 4
trainer:
  max_epochs: 40
