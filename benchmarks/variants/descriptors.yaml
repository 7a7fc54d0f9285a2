VGG16: {model.branches.hu: null}
VGG16 + Hu:
VGG16 + HOG: {model.branches.hu: null, model.branches.hog.scaling: block}
VGG16 + LBP: {model.branches.hu: null, model.branches.lbp: {}}
VGG16 + texture: {model.branches.hu: null, model.branches.texture: {}}
