# Overlay: train only the head and the last stage of a pretrained backbone.
model:
  backbone:
    frozen: false
    trained_stages: 1
