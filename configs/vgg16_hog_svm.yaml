# Frozen VGG16 and HOG into an RBF SVM.
model:
  backbone: {name: vgg16, frozen: true}
  branches:
    hog: {scaling: block}
  head:
    kind: svm
    c: 10
  augmentation: {}  # takes effect with --data.views=N, which gives the SVM N views of each slice
data:
  published: {test: 0.2, val: 0.1}
