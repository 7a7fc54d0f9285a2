"""The densities of the lungs and their lesions."""

import cv2
import numpy as np
from torch import Tensor

from covnet.imaging.window import AIR
from covnet.segmentation.measuring.grading import midline as find_midline
from covnet.segmentation.probes import spread

_EMPHYSEMA_BELOW, _CONSOLIDATION_FROM = -950, -300
_HU = np.arange(AIR, 3072)
_PROBED_SLICES = 8
_SECOND_DIFFERENCE = np.array([1, -2, 1], np.float32)
_MEASURES = ("mean_hu", "laa950", "perc15_hu", "ground_glass_share", "consolidation_share")
DENSITIES = tuple(side + name for side in ("", "right_", "left_") for name in _MEASURES)
"""The keys of :func:`densities`."""


def densities(
    hu: Tensor,
    lungs: Tensor,
    lesions: Tensor,
    voxel_ml: Tensor | None = None,
    midline: int | None = None,
) -> dict[str, float]:
    """Measure both lungs together and each alone, lesions included. A missing lung's are NaN.

    Args:
        hu: Whole Hounsfield units ``(N, 1, H, W)`` of an upright scan.
        lungs: Bool ``(N, H, W)``.
        lesions: Bool ``(N, H, W)``. Only those within the lungs count.
        voxel_ml: The volume of a voxel in each slice, where the spacing is uneven.
        midline: The first column of the left lung. By default it is found in `lungs`.

    Example:
        >>> import torch
        >>> hu = torch.tensor([[[[-980, -500, 40, -900, -100]]]])
        >>> measures = densities(hu, hu[:, 0] < 0, hu[:, 0] > -600)
        >>> measures["mean_hu"], measures["right_laa950"], measures["left_consolidation_share"]
        (-620.0, 0.5, 0.5)
    """
    midline = find_midline(lungs) if midline is None else midline
    histograms = np.zeros((2, 2, len(_HU)))  # By side, then for lung and lesion.
    planes = zip(hu[:, 0].numpy(), lungs.numpy(), lesions.numpy(), strict=True)
    for index, (values, lung, lesion) in enumerate(planes):
        weight = 1.0 if voxel_ml is None else float(voxel_ml[index])
        for side, columns in zip(histograms, (slice(midline), slice(midline, None)), strict=True):
            for histogram, mask in zip(side, (lung, lung & lesion), strict=True):
                inside = values[:, columns][mask[:, columns]].clip(_HU[0], _HU[-1])
                histogram += weight * np.bincount(inside - AIR, minlength=len(_HU))
    measures = (value for side in (histograms.sum(0), *histograms) for value in _measured(*side))
    return dict(zip(DENSITIES, measures, strict=True))


def noise_level(values: Tensor, lungs: Tensor) -> float:
    """Estimate the standard deviation of the noise in the lungs, from a few slices.

    Immerkær's 3×3 filter (1996) cancels smooth anatomy. Its median ignores the edges of vessels.

    Args:
        values: Hounsfield units or grey levels ``(N, 1, H, W)``. The result has their unit.
        lungs: Bool ``(N, H, W)``. If it is empty, the result is 0.
    """
    with_lung = np.flatnonzero(lungs.numpy().any((1, 2)))
    if not len(with_lung):
        return 0.0
    residuals = []
    for index in with_lung[spread(len(with_lung), _PROBED_SLICES)]:
        plane = values[index, 0].float().numpy()
        filtered = cv2.sepFilter2D(plane, -1, _SECOND_DIFFERENCE, _SECOND_DIFFERENCE)
        residuals.append(np.abs(filtered[lungs[index].numpy()]))
    # The filter multiplies white noise by 6, and a normal variable's median size is 0.6745 σ.
    return float(np.median(np.concatenate(residuals))) / (6 * 0.6745)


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
