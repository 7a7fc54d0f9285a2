"""The share of lung that lesions involve, and its grade."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from covnet.errors import CovnetError

# The least share for CT-1 to CT-4. The first is a floor against stray pixels.
_GRADE_STARTS = (0.005, 0.25, 0.5, 0.75)
_VALLEY_DEPTH = 0.8
_MIN_GAP = 0.03  # of the lungs


@dataclass(frozen=True)
class Involvement:
    """How much of a scan's lungs is lesion. Shares lie in [0, 1]; a missing lung's is 0.

    Attributes:
        lesion_share: Of both lungs together.
        right_share: Of the patient's right lung, on the left of the image.
        left_share: Of the patient's left lung.
        grade: ``CT-0`` to ``CT-4``, by the worse lung: under 0.5 %, under 25 %, under 50 %,
            under 75 %, or more. It is not clinically validated.
        lung_ml: The volume of both lungs, lesions included; None without a voxel volume.
        lesion_ml: The volume of the lesions; None without a voxel volume.
    """

    lesion_share: float
    right_share: float
    left_share: float
    grade: str
    lung_ml: float | None = None
    lesion_ml: float | None = None


def involvement(
    lungs: Tensor, lesions: Tensor, voxel_ml: float | Sequence[float] | Tensor | None = None
) -> Involvement:
    """Measure and grade one upright scan from its bool masks ``(N, H, W)``.

    Args:
        lungs: The lungs.
        lesions: The lesions. Only those within the lungs count.
        voxel_ml: The volume of a voxel in millilitres (1,000 mm³): one value, or one for each
            slice where the spacing is uneven. The shares are then weighted by it.

    Raises:
        CovnetError: If the lung mask is empty.

    Example:
        >>> import torch
        >>> lungs = torch.tensor([[[1, 1, 0, 1, 1]] * 5]).bool()
        >>> lesions = torch.zeros_like(lungs)
        >>> lesions[0, :4, 0] = True
        >>> result = involvement(lungs, lesions, voxel_ml=0.5)
        >>> result.lesion_share, result.right_share, result.grade, result.lung_ml, result.lesion_ml
        (0.2, 0.4, 'CT-2', 10.0, 2.0)
    """
    if lungs.shape != lesions.shape:
        raise ValueError(f"Masks differ in shape: {tuple(lungs.shape)}, {tuple(lesions.shape)}")
    lung, lesion = _column_counts(lungs), _column_counts(lesions & lungs)
    weights = np.ones(len(lung)) if voxel_ml is None else _per_slice(voxel_ml, len(lung))
    lung, lesion = weights @ lung, weights @ lesion
    if not lung.any():
        raise CovnetError("No lungs found, so there is no share to grade. Is this a chest CT?")
    split = midline(lungs)
    both, right, left = (
        float(lesion[side].sum() / (lung[side].sum() or 1))
        for side in (slice(None), slice(split), slice(split, None))
    )
    grade = f"CT-{bisect_right(_GRADE_STARTS, max(right, left))}"
    if voxel_ml is None:
        return Involvement(both, right, left, grade)
    return Involvement(both, right, left, grade, float(lung.sum()), float(lesion.sum()))


def _per_slice(voxel_ml: float | Sequence[float] | Tensor, count: int) -> NDArray[np.float64]:
    values = np.asarray(voxel_ml.cpu() if isinstance(voxel_ml, Tensor) else voxel_ml, np.float64)
    if values.shape not in ((), (count,)) or not (np.isfinite(values) & (values > 0)).all():
        raise ValueError(f"Give one positive voxel volume, or one for each of {count} slices")
    return np.broadcast_to(values, count)


def _column_counts(mask: Tensor) -> NDArray[np.float64]:
    """The marked voxels ``(N, W)`` in each column of each slice."""
    # NumPy sums bools without first widening the whole volume.
    return np.asarray(mask.cpu().numpy().reshape(-1, *mask.shape[-2:]).sum(1), np.float64)


def midline(lungs: Tensor) -> int:
    """The first column of the left lung: the deepest valley in the count of lung per column."""
    lung = _column_counts(lungs).sum(0)
    rim = np.minimum(np.maximum.accumulate(lung), np.maximum.accumulate(lung[::-1])[::-1])
    split = int((rim - lung).argmax())
    if lung[split] < _VALLEY_DEPTH * rim[split] and (rim - lung).sum() > _MIN_GAP * lung.sum():
        return split
    # There is one lung. It is hollow towards the heart; or else its place in the image decides.
    columns, hollow = np.arange(len(lung)), np.zeros(len(lung))
    for plane in lungs.cpu().numpy().reshape(-1, *lungs.shape[-2:]).view(np.uint8):
        if plane.any():
            hull = cv2.fillConvexPoly(plane * 0, cv2.convexHull(cv2.findNonZero(plane)), 1)
            hollow += (hull > plane).sum(0)
    heart = (
        columns @ hollow / hollow.sum() if hollow.sum() > _MIN_GAP * lung.sum() else columns.mean()
    )
    return len(lung) if columns @ lung <= heart * lung.sum() else 0
