# Overlay: CC-CCII, with COVID-19, other pneumonia and normal lungs.
data:
  name: cc_ccii
