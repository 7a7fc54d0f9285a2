"""Clustering grey levels.

A slice has only 256 grey levels, so everything here works on its histogram. The results are
those of clustering every pixel.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Floats = NDArray[np.float64]

_ITERATIONS = 200
_TOLERANCE = 1e-2  # grey levels


def grey_levels(slices: Tensor) -> NDArray[np.uint8]:
    """Return slices ``(B, 1, H, W)`` in [0, 1], on any device, as 8-bit images ``(B, H, W)``."""
    if slices.ndim != 4 or slices.shape[1] != 1 or not slices.is_floating_point():
        raise ValueError(
            f"Expected float slices of shape (B, 1, H, W), got {slices.dtype} {tuple(slices.shape)}"
        )
    levels = (slices.detach()[:, 0].float() * 255).round_().clamp_(0, 255)
    return levels.to(torch.uint8).contiguous().cpu().numpy()


def histogram(pixels: NDArray[np.uint8]) -> tuple[Floats, Floats]:
    """Return the grey levels that occur, in ascending order, and how often each does."""
    counts = np.bincount(pixels.ravel())
    levels = np.flatnonzero(counts)
    return levels.astype(np.float64), counts[levels].astype(np.float64)


def cluster_centres(levels: Floats, counts: Floats, k: int, *, fuzzy: bool = True) -> Floats:
    """Return the ascending centres found by fuzzy c-means (m = 2) or by k-means.

    The centres start evenly spread over the range of grey levels, so there is no randomness.

    Example:
        >>> cluster_centres(np.array([0.0, 10.0, 200.0]), np.array([3.0, 1.0, 5.0]), 2, fuzzy=False)
        array([  2.5, 200. ])
    """
    centres = np.linspace(levels[0], levels[-1], 2 * k + 1)[1::2]
    for _ in range(_ITERATIONS):
        weights = _weights(levels, centres, fuzzy) * counts
        mass = weights.sum(1)
        previous = centres
        centres = np.divide(weights @ levels, mass, out=previous.copy(), where=mass > 0)
        if np.abs(centres - previous).max() < _TOLERANCE:
            break
    return np.sort(centres)


def _weights(levels: Floats, centres: Floats, fuzzy: bool) -> Floats:
    """Return each grey level's squared membership of each cluster, as ``(k, grey levels)``."""
    distances = (levels - centres[:, None]) ** 2
    if not fuzzy:
        return np.eye(len(centres))[:, distances.argmin(0)]
    closeness = 1 / np.maximum(distances, 1e-12)
    weights: Floats = (closeness / closeness.sum(0)) ** 2
    return weights
