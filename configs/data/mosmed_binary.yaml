# Overlay: MosMed as CT-0 against every other grade.
data:
  name: mosmed
  binary: true
model:
  head:
    kind: attention  # a grade belongs to a whole scan, not to each of its slices
