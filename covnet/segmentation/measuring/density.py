"""The densities of the lungs and their lesions."""

import numpy as np
from torch import Tensor

from covnet.imaging.window import AIR
from covnet.segmentation.measuring.grading import midline

_EMPHYSEMA_BELOW, _CONSOLIDATION_FROM = -950, -300
_HU = np.arange(AIR, 3072)
_MEASURES = ("mean_hu", "laa950", "perc15_hu", "ground_glass_share", "consolidation_share")
DENSITIES = tuple(side + name for side in ("", "right_", "left_") for name in _MEASURES)
"""The keys of :func:`densities`."""


def densities(
    hu: Tensor, lungs: Tensor, lesions: Tensor, voxel_ml: Tensor | None = None
) -> dict[str, float]:
    """Measure both lungs together and each alone, lesions included. A missing lung's are NaN.

    Args:
        hu: Whole Hounsfield units ``(N, 1, H, W)`` of an upright scan.
        lungs: Bool ``(N, H, W)``.
        lesions: Bool ``(N, H, W)``. Only those within the lungs count.
        voxel_ml: The volume of a voxel in each slice, where the spacing is uneven.

    Example:
        >>> import torch
        >>> hu = torch.tensor([[[[-980, -500, 40, -900, -100]]]])
        >>> found = densities(hu, hu[:, 0] < 0, hu[:, 0] > -600)
        >>> found["mean_hu"], found["right_laa950"], found["left_consolidation_share"]
        (-620.0, 0.5, 0.5)
    """
    split, volumes = midline(lungs), np.zeros((2, 2, len(_HU)))
    for index, (values,) in enumerate(hu.numpy()):
        weight = 1.0 if voxel_ml is None else float(voxel_ml[index])
        masks = lungs[index].numpy(), (lungs[index] & lesions[index]).numpy()
        for side, columns in zip(volumes, (slice(split), slice(split, None)), strict=True):
            for histogram, mask in zip(side, masks, strict=True):
                own = values[:, columns][mask[:, columns]].clip(_HU[0], _HU[-1])
                histogram += weight * np.bincount(own - AIR, minlength=len(_HU))
    found = (value for side in (volumes.sum(0), *volumes) for value in _measured(*side))
    return dict(zip(DENSITIES, found, strict=True))


def _measured(lung: np.ndarray, lesion: np.ndarray) -> list[float]:
    if not (total := lung.sum()):
        return [np.nan] * len(_MEASURES)
    is_dense = _HU >= _CONSOLIDATION_FROM
    return [
        float(lung @ _HU / total),
        float(lung[_HU < _EMPHYSEMA_BELOW].sum() / total),
        float(_HU[lung.cumsum().searchsorted(0.15 * total)]),
        float(lesion[~is_dense].sum() / total),
        float(lesion[is_dense].sum() / total),
    ]
