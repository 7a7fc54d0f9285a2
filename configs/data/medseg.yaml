# Overlay: MedSeg's nine volumes with lung and lesion masks.
data:
  name: medseg
