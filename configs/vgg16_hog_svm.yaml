# Frozen VGG16 and HOG into an RBF SVM.
model:
  backbone: {name: vgg16, frozen: true}
  branches:
    hog: {scaling: block, weight: 0.25}
  head:
    kind: svm
    c: 10
    gamma: 0.25
  augmentation: {}  # takes effect with --data.views=N, which gives the SVM N views of each slice
data:
  published: {test: 0.2, val: 0.05}
