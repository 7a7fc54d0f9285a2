"""Fluid in the chest, which the U-Net takes for consolidated lung."""

from collections.abc import Callable

import cv2
import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from covnet.imaging import resize
from covnet.segmentation.inference.air import aerated

_SIDE = 128
_WATER_HU = (-25, 25)
_AIRLESS_FROM = 0.93  # of the way from air to soft tissue: about -30 HU
_MIN_SHARE = 0.01  # of the lungs
_IN_PLANE = np.ones((1, 3, 3), bool)


def fluid(hu: Tensor, lungs: Tensor) -> Tensor:
    """Mask the collections within lungs ``(N, H, W)`` that are as dense as water throughout."""
    return _collections(hu, lungs, lambda small: (small > _WATER_HU[0]) & (small < _WATER_HU[1]))


def solid(slices: Tensor, lungs: Tensor) -> Tensor:
    """Mask the collections that hold no air at all, which may be fluid or collapsed lung."""
    return _collections(slices, lungs, lambda small: ~aerated(small, _AIRLESS_FROM))


def _smooth(slices: Tensor) -> Tensor:
    """Noise would break a collection into pieces. A median leaves its edge in place."""
    planes = [cv2.medianBlur(plane, 3) for plane in slices[:, 0].cpu().numpy()]
    return torch.from_numpy(np.stack(planes))[:, None]


def _collections(values: Tensor, lungs: Tensor, fits: Callable[[Tensor], Tensor]) -> Tensor:
    found, grid = torch.zeros_like(lungs), (_SIDE, _SIDE)
    if not len(used := lungs.flatten(1).any(1).nonzero()[:, 0]):
        return found
    parts = used.split(8)
    inside = torch.cat([resize(lungs[part, None].float(), grid)[:, 0] > 0.5 for part in parts])
    even = torch.cat([fits(_smooth(resize(values[part].float(), grid)))[:, 0] for part in parts])
    core = ndimage.binary_opening((inside & even).numpy(), _IN_PLANE)
    labels, _ = ndimage.label(core)
    large = (np.bincount(labels[core], minlength=1) > _MIN_SHARE * int(inside.sum()))[labels]
    # Its edge blurs into the lung and the wall.
    for index, plane in zip(used, ndimage.binary_dilation(large, _IN_PLANE), strict=True):
        if plane.any():
            whole = resize(torch.tensor(plane).float()[None, None], (lungs.size(1), lungs.size(2)))
            found[index] = lungs[index] & (whole[0, 0] > 0)
    return found
