no texture: {model.branches.texture: null}
weight 0.05: {model.branches.texture.weight: 0.05}
weight 0.2: {model.branches.texture.weight: 0.2}
weight 1: {model.branches.texture.weight: 1}
