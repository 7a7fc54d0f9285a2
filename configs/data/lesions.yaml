# Overlay: MedSeg's slices with lung and lesion masks.
data:
  name: lesions
