# Overlay: MosMed's four grades: CT-0, CT-1, CT-2, and CT-3 with CT-4.
data:
  name: mosmed
  binary: false
model:
  head:
    kind: attention  # a grade belongs to a whole scan, not to each of its slices
