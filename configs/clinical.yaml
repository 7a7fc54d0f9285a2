# The clinical baseline: age and sex alone, without the images. It needs a label table with them.
model:
  branches:
    clinical: {columns: [age, sex]}
  head:
    kind: logistic
