"""Random numbers and smooth fields for augmentation, drawn anew for each sample of a batch."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor


def uniform(slices: Tensor, low: float, high: float) -> Tensor:
    """Return one uniform number for each sample, ``(B, 1, 1, 1)``."""
    return low + (high - low) * torch.rand(len(slices), 1, 1, 1, device=slices.device)


def chance(slices: Tensor, share: float) -> Tensor:
    """Return 1 for about that share of the samples and 0 for the others, ``(B, 1, 1, 1)``."""
    return (uniform(slices, 0, 1) < share).float()


def smooth_noise(slices: Tensor, cells: int, channels: int = 1) -> Tensor:
    """Return normal noise with that many cells along each side of the slices."""
    coarse = torch.randn(len(slices), channels, cells, cells, device=slices.device)
    return F.interpolate(coarse, slices.shape[-2:], mode="bilinear", align_corners=True)


def random_blur(slices: Tensor, least: float, most: float) -> Tensor:
    """Blur each sample by its own standard deviation, given as a share of the side."""
    from kornia.filters import gaussian_blur2d

    side = slices.shape[-1]
    sigma = (side * uniform(slices, least, most)).clamp(min=0.05).view(-1, 1)
    width = 2 * math.ceil(2.5 * side * most) + 1
    return gaussian_blur2d(slices, width, sigma.expand(-1, 2), border_type="replicate")
