"""Seeded images for the descriptors' tests."""

import numpy as np
import torch
from scipy import ndimage


def noise(*shape, seed=0, dtype=torch.float32):
    return torch.rand(*shape, generator=torch.Generator().manual_seed(seed), dtype=dtype)


def textures(count=2, height=64, width=64, seed=0, blur=1.5):
    """Whole grey levels with flat black and white patches, so full of ties."""
    field = np.random.default_rng(seed).normal(size=(count, 1, height, width))
    field = ndimage.gaussian_filter(field, (0, 0, blur, blur))
    levels = np.rint(128 + 70 * field / field.std()).clip(0, 255)
    return torch.from_numpy(levels).float() / 255


def masked(x):
    """Black outside an ellipse that is off centre."""
    down, across = (torch.linspace(-1, 1, size) for size in x.shape[2:])
    return x * ((down[:, None] / 0.7) ** 2 + ((across - 0.3) / 0.45) ** 2 < 1)


def each(reference, x, **options):
    """Apply a reference to each image of ``(B, 1, H, W)``."""
    return np.stack([reference(image, **options) for image in x[:, 0].numpy()])
