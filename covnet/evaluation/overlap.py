"""How well predicted masks match true ones.

Scores are functions of counts that add up over slices, so any set of slices or any resampling of
patients is scored by summing rows.
"""

import math

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray
from scipy import ndimage
from torch import Tensor

from covnet.segmentation.classical.morphology import Mask, boundary

COUNTS = (
    "true_positives",
    "false_positives",
    "false_negatives",
    "true_negatives",
    "predicted_boundary",
    "predicted_boundary_matched",
    "true_boundary",
    "true_boundary_matched",
)
"""The keys of :func:`overlap`, in the order in which :func:`overlap_scores` reads an array."""

_BOUNDARY_TOLERANCE = 0.0075  # of the image's diagonal


def overlap(predicted: Tensor | Mask, truth: Tensor | Mask) -> dict[str, int]:
    """Count agreeing pixels and boundary pixels for one slice's bool masks ``(H, W)``.

    A boundary pixel is matched if the other mask's boundary lies within 0.75 % of the image's
    diagonal.
    """
    marked, true = (
        np.asarray(mask.cpu() if isinstance(mask, Tensor) else mask, np.bool_)
        for mask in (predicted, truth)
    )
    if marked.ndim != 2 or marked.shape != true.shape:
        raise ValueError(f"Expected two masks of one shape (H, W): {marked.shape}, {true.shape}")
    marked_edge, true_edge = boundary(marked), boundary(true)
    pixels = (
        marked & true,
        marked & ~true,
        ~marked & true,
        ~marked & ~true,
        marked_edge,
        marked_edge & _near(true_edge),
        true_edge,
        true_edge & _near(marked_edge),
    )
    return {name: int(mask.sum()) for name, mask in zip(COUNTS, pixels, strict=True)}


def overlap_scores(counts: ArrayLike | pd.DataFrame | pd.Series) -> dict[str, NDArray[np.float64]]:
    """Score sums of :func:`overlap`'s counts.

    Args:
        counts: An array ``(..., 8)`` in the order of ``COUNTS``, or a table or series that has
            those names.

    Returns:
        Arrays ``(...)``. ``dice`` and ``boundary_f1`` are of the marked class, and NaN where both
        masks are empty. ``global_accuracy``, ``mean_accuracy``, ``mean_iou`` and ``weighted_iou``
        take in the background too, and leave out a class for which they are undefined.

    Example:
        >>> truth = np.array([[True, True, False, False]])
        >>> counts = overlap(np.array([[True, False, True, False]]), truth)
        >>> float(overlap_scores(pd.Series(counts))["dice"])
        0.5
    """
    if isinstance(counts, pd.DataFrame | pd.Series):
        counts = counts[list(COUNTS)].to_numpy()
    tp, fp, fn, tn, marked, marked_hit, true, true_hit = np.moveaxis(
        np.asarray(counts, float), -1, 0
    )
    hits, sizes = np.stack([tp, tn]), np.stack([tp + fn, tn + fp])
    with np.errstate(invalid="ignore"):
        accuracy, iou = hits / sizes, hits / (hits + fp + fn)
        precision, recall = marked_hit / marked, true_hit / true
        boundary_f1 = np.nan_to_num(2 * precision * recall / (precision + recall))
        return {
            "dice": 2 * tp / (2 * tp + fp + fn),
            "global_accuracy": hits.sum(0) / sizes.sum(0),
            "mean_accuracy": np.nansum(accuracy, 0) / np.isfinite(accuracy).sum(0),
            "mean_iou": np.nansum(iou, 0) / np.isfinite(iou).sum(0),
            "weighted_iou": np.nansum(iou * sizes, 0) / sizes.sum(0),
            "boundary_f1": np.where(marked + true > 0, boundary_f1, np.nan),
        }


def _near(edge: Mask) -> Mask:
    if not edge.any():
        return edge
    near: Mask = ndimage.distance_transform_edt(~edge) <= _BOUNDARY_TOLERANCE * math.hypot(
        *edge.shape
    )
    return near
