the recipe:
300 trees: {model.head.trees: 300}
no selection by entropy:
  model.backbone.keep: null
  model.branches: {inception.keep: null, nhr.keep: null, hog.keep: null, sfta.keep: null, surf.keep: null}
whole slices in place of lesions:
  model.branches: {nhr.region: slice, hog.region: slice, sfta.region: slice}
a logistic head: {model.head.kind: logistic}
an RBF SVM: {model.head.kind: svm}
