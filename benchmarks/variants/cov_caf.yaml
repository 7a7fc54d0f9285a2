the recipe:
descriptors at a tenth of the weight: {model.branches: {hog.weight: 0.1, daisy.weight: 0.1}}
no descriptors: {model.branches: {hog: null, daisy: null}}
the CNN on the whole slice: {model.backbone.region: slice}
