"""Coronal and sagittal views, other windows and scrambled images, made from axial slices."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from covnet.imaging import resize
from scripts.annotated import Annotated

_AIR_HU, _TISSUE_HU = -1000, 40


def reformat(rng: np.random.Generator, volume: Annotated, side: int) -> Tensor:
    """A coronal or sagittal cut through the lungs ``(3, side, side)``: grey levels, then masks."""
    axis = 2 if rng.random() < 0.65 else 3
    counts = volume.masks[:, 0].sum((0, 4 - axis)).double().numpy() ** 2
    index = int(rng.choice(len(counts), p=counts / counts.sum()))
    cut = torch.cat([volume.slices.select(axis, index), volume.masks.select(axis, index)], dim=1)
    return resize(cut.transpose(0, 1)[None], (side, side))[0]


def rewindow(rng: np.random.Generator, volume: Annotated, side: int) -> Tensor:
    """A slice with its masks ``(3, side, side)`` in a mediastinal or a far too narrow window."""
    counts = volume.masks[:, 0].sum((1, 2)).double().numpy()
    index = int(rng.choice(len(counts), p=counts / counts.sum()))
    image = volume.slices[index]
    # The volumes are stored as grey levels, so air and tissue have to give the scale.
    air = image[image > 0.05].quantile(0.1)
    tissue = image[(image > 0.65) & (image < 0.99)].quantile(0.6)
    hu = _AIR_HU + (_TISSUE_HU - _AIR_HU) * (image - air) / (tissue - air)
    if rng.random() < 0.55:
        width = rng.uniform(300, 500)
        black = rng.uniform(10, 60) - width / 2
    else:
        width, black = rng.uniform(180, 330), rng.uniform(-1030, -990)
    layers = torch.cat([((hu - black) / width).clamp(0, 1), volume.masks[index]])
    return resize(layers[None], (side, side))[0]


def scramble(rng: np.random.Generator, image: Tensor) -> Tensor:
    """An image ``(1, S, S)`` with its textures kept and its anatomy destroyed."""
    side = image.shape[-1]
    cells = int(rng.integers(2, 7))
    places = torch.from_numpy(rng.uniform(-1, 1, (1, 2, cells, cells))).float()
    grid = F.interpolate(places, (side, side), mode="bicubic", align_corners=True)
    moved = F.grid_sample(
        image[None], grid.permute(0, 2, 3, 1), padding_mode="reflection", align_corners=False
    )[0]
    if rng.random() < 0.3:
        moved = torch.where(torch.arange(side) < side // 2, moved, moved.flip(2))
    return 1 - moved if rng.random() < 0.5 else moved
