"""The share of lung that lesions involve, and its grade."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from covnet.errors import CovnetError

Floats = NDArray[np.float64]

# The least share for CT-1 to CT-4. The first is a floor against stray pixels.
_GRADE_STARTS = (0.005, 0.25, 0.5, 0.75)
# Between two lungs, the count of lung per column falls below this share of the lower peak.
_VALLEY_DEPTH = 0.8
_MIN_GAP = 0.03  # The volume of that valley, as a share of the lungs.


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
    weights = slice_weights(voxel_ml, len(lungs) if lungs.ndim > 2 else 1)
    lung_columns, lesion_columns = (column_sums(mask, weights) for mask in (lungs, lesions & lungs))
    return involvement_of_columns(
        lung_columns, lesion_columns, midline(lungs), in_ml=voxel_ml is not None
    )


def involvement_of_columns(
    lungs: Floats, lesions: Floats, midline: int, *, in_ml: bool = False
) -> Involvement:
    """Return the :func:`involvement` from the amounts of lung and lesion in each column.

    Args:
        lungs: ``(W,)``, from :func:`column_sums`.
        lesions: Likewise.
        midline: The first column of the left lung.
        in_ml: Whether the amounts are millilitres.
    """
    if not lungs.any():
        raise CovnetError("No lungs found, so there is no share to grade. Is this a chest CT?")
    both, right, left = (
        float(lesions[side].sum() / (lungs[side].sum() or 1))
        for side in (slice(None), slice(midline), slice(midline, None))
    )
    grade = f"CT-{bisect_right(_GRADE_STARTS, max(right, left))}"
    if not in_ml:
        return Involvement(both, right, left, grade)
    return Involvement(both, right, left, grade, float(lungs.sum()), float(lesions.sum()))


def slice_weights(voxel_ml: float | Sequence[float] | Tensor | None, count: int) -> Floats:
    """Return what one voxel of each slice counts for: its volume, or 1 if that is unknown."""
    if voxel_ml is None:
        return np.ones(count)
    values = np.asarray(voxel_ml.cpu() if isinstance(voxel_ml, Tensor) else voxel_ml, np.float64)
    if values.shape not in ((), (count,)) or not (np.isfinite(values) & (values > 0)).all():
        raise ValueError(f"Give one positive voxel volume, or one for each of {count} slices")
    return np.broadcast_to(values, count)


def column_sums(mask: Tensor, weights: Floats | None = None) -> Floats:
    """Return the marked voxels ``(W,)`` in each column of a mask, with a weight for each slice."""
    # NumPy sums bytes without first widening the whole volume, as torch would.
    counts = _planes(mask).sum(1, dtype=np.uint16)
    return np.asarray(counts.sum(0) if weights is None else weights @ counts, np.float64)


def midline(lungs: Tensor) -> int:
    """Return the first column of the left lung: the deepest valley in the lung of each column.

    If there is only a right lung, that is the mask's width. If there is only a left one, it is 0.
    """
    lung = column_sums(lungs)
    deepest, gap = _valley(lung)
    if gap:
        return deepest
    # There is one lung, which is concave towards the heart. If it is convex, the heart is taken to
    # lie in the middle of the image.
    columns, concavity = np.arange(len(lung)), np.zeros(len(lung))
    for plane in _planes(lungs):
        if plane.any():
            hull = cv2.fillConvexPoly(plane * 0, cv2.convexHull(cv2.findNonZero(plane)), 1)
            concavity += (hull > plane).sum(0)
    is_concave = concavity.sum() > _MIN_GAP * lung.sum()
    heart = columns @ concavity / concavity.sum() if is_concave else columns.mean()
    return len(lung) if columns @ lung <= heart * lung.sum() else 0


def lies_sideways(lungs: Tensor) -> bool:
    """Say whether the gap between the lungs runs across the image rather than down it."""
    rows = _planes(lungs).sum(2, dtype=np.uint16).sum(0, dtype=np.float64)
    return _valley(rows)[1] > _valley(column_sums(lungs))[1]


def _valley(profile: Floats) -> tuple[int, float]:
    """Return the deepest place between two lungs, and the gap's volume, which is 0 for one lung."""
    # The profile as it would be if every valley were filled to its lower side.
    filled = np.minimum(np.maximum.accumulate(profile), np.maximum.accumulate(profile[::-1])[::-1])
    valleys = filled - profile
    deepest, gap = int(valleys.argmax()), float(valleys.sum())
    is_deep = profile[deepest] < _VALLEY_DEPTH * filled[deepest]
    return deepest, gap if is_deep and gap > _MIN_GAP * profile.sum() else 0.0


def _planes(mask: Tensor) -> NDArray[np.uint8]:
    return mask.bool().cpu().numpy().reshape(-1, *mask.shape[-2:]).view(np.uint8)
