# A U-Net for lungs and lesions, on a pretrained ResNet18 encoder.
task: segmentation
model:
  unet:
    encoder: resnet18
    depth: 4
    width: 16
    dropout: 0
  optimizer:
    name: adamw
    lr: 3.0e-3
    pretrained_lr: 1.0e-3
    weight_decay: 0.01
    schedule: cosine
    patience: null  # the loss of a few validation slices is noisy until the rate has fallen
data:
  name: lesions
  batch_size: 6
trainer:
  max_epochs: 130
