"""The share of lung that lesions involve, and its grade."""

from bisect import bisect_right
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from covnet.errors import CovnetError

# The least share for CT-1 to CT-4. The first is a floor against stray pixels.
_GRADE_STARTS = (0.005, 0.25, 0.5, 0.75)
_VALLEY_DEPTH = 0.8


@dataclass(frozen=True)
class Involvement:
    """How much of a scan's lungs is lesion. Shares lie in [0, 1]; a missing lung's is 0.

    Attributes:
        lesion_share: Of both lungs together.
        right_share: Of the patient's right lung, on the left of the picture.
        left_share: Of the patient's left lung.
        grade: ``CT-0`` to ``CT-4``, by the worse lung: under 0.5 %, under 25 %, under 50 %,
            under 75 %, or more. It is not clinically validated.
    """

    lesion_share: float
    right_share: float
    left_share: float
    grade: str


def involvement(lungs: Tensor, lesions: Tensor) -> Involvement:
    """Measure and grade one upright scan from its bool masks ``(N, H, W)``.

    Raises:
        CovnetError: If the lung mask is empty.

    Example:
        >>> import torch
        >>> lungs = torch.tensor([[[1, 1, 0, 1, 1]] * 5]).bool()
        >>> lesions = torch.zeros_like(lungs)
        >>> lesions[0, :4, 0] = True
        >>> involvement(lungs, lesions)
        Involvement(lesion_share=0.2, right_share=0.4, left_share=0.0, grade='CT-2')
    """
    if lungs.shape != lesions.shape:
        raise ValueError(f"Masks differ in shape: {tuple(lungs.shape)}, {tuple(lesions.shape)}")
    lung, lesion = _column_counts(lungs), _column_counts(lesions & lungs)
    if not lung.any():
        raise CovnetError("No lungs found, so there is no share to grade. Is this a chest CT?")
    split = _midline(lung)
    both, right, left = (
        float(lesion[side].sum() / max(lung[side].sum(), 1))
        for side in (slice(None), slice(split), slice(split, None))
    )
    return Involvement(both, right, left, f"CT-{bisect_right(_GRADE_STARTS, max(right, left))}")


def _column_counts(mask: Tensor) -> NDArray[np.int64]:
    # NumPy sums bools without first widening the whole volume.
    counts: NDArray[np.int64] = mask.cpu().numpy().reshape(-1, mask.shape[-1]).sum(0)
    return counts


def _midline(lung: NDArray[np.int64]) -> int:
    """The column between the lungs: the deepest valley in the count of lung per column."""
    rim = np.minimum(np.maximum.accumulate(lung), np.maximum.accumulate(lung[::-1])[::-1])
    split = int((rim - lung).argmax())
    if lung[split] < _VALLEY_DEPTH * rim[split]:
        return split
    # With no valley there is one lung, which belongs to the side that holds most of it.
    return len(lung) if 2 * lung[: len(lung) // 2].sum() >= lung.sum() else 0
