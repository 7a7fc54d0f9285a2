# Overlay: train only the head and the last stage of a pretrained backbone.
model:
  backbone:
    trained_stages: 1
