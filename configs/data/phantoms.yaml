# Overlay: generated phantoms.
data:
  name: phantoms
