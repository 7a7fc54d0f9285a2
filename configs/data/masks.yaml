# Overlay: your own scans with lung and lesion masks. Add --data.root=FOLDER.
data:
  name: masks
