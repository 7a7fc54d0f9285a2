# Overlay: your own scans. Add --data.root=FOLDER.
data:
  name: folder
