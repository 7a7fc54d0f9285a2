# Overlay: MosMed as CT-0 against every other grade.
data:
  name: mosmed
  binary: true
