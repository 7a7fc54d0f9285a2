# Overlay: three kinds of emphysema and normal lungs, downloaded on first use.
data:
  name: emphysema
