"""Recovering the region that somebody drew from the values of a mask file.

An exact mask holds a few labels on a background of 0. JPEG, interpolation and antialiasing blur
its edges, so that every value above 0 would give too large a region. Such an inexact mask is cut
at half of the region's value, which is where a blurred edge lay.
"""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from covnet.imaging.refusal import UnreadableError

Values = NDArray[Any]
Labels = NDArray[np.integer[Any]]

# Whole numbers up to this are always labels: interpolation has no room for an edge between them.
_FEW_LABELS = 15
_MAX_LABELS = 256
# Scale factors in a header leave labels slightly off.
_ROUNDING = 0.01
# A value is part of a blurred edge if this share of its voxels touch another value above 0.
_EDGE_SHARE = 0.9
_WHITES = (1, 255)
# A voxel must be more than half inside. Exactly half is stored with an error, such as 128 of 255.
_CUT = 0.51
_SAVE_EXACTLY = "Save it as PNG or NIfTI, and resample it by the nearest neighbour."


def drawn_labels(values: Values, path: Path, *, lossy: bool = False) -> Labels:
    """Return the (N, H, W) labels that were drawn, with 0 for the background.

    Args:
        values: The mask as it is stored. Exact integers are returned without a copy.
        path: Its file, for messages.
        lossy: Whether its format is known to change values, as JPEG does.

    Raises:
        UnreadableError: If the values do not show what was drawn.

    Example:
        >>> edge = np.array([[[0, 0, 20, 110, 240, 255, 255, 255]]], np.float32)
        >>> drawn_labels(edge, Path("mask.png")).tolist()
        [[[0, 0, 0, 0, 255, 255, 255, 255]]]
    """
    low, high = float(values.min()), float(values.max())
    if not np.isfinite(high - low):
        raise UnreadableError(path, "Some of its labels are NaN or infinite. Set them to 0.")
    if high <= 0:
        return np.zeros(values.shape, np.uint8)
    labels = _whole(values) if high > 1 - _ROUNDING else None
    if labels is not None and high <= _FEW_LABELS and lossy:
        raise UnreadableError(path, f"JPEG has destroyed its small labels. {_SAVE_EXACTLY}")
    if labels is None or high > _FEW_LABELS:
        if lossy or _is_blurred(values):
            return _cut_at_half(values.astype(np.float32, copy=False), path)
        labels = _of_scaled_labels(values) if labels is None else labels
    if _ROUNDING < low < high:
        raise UnreadableError(path, "It has no background. Set all that is not marked to 0.")
    # Resampling may fill what lies outside the original mask with the value of air.
    return labels.clip(min=0) if low < 0 else labels


def _whole(values: Values) -> Labels | None:
    """Return the values as integers, or None if they are not whole numbers."""
    if np.issubdtype(values.dtype, np.integer):
        return values
    labels = np.empty(values.shape, np.int32)
    for plane, whole in zip(values, labels, strict=True):
        rounded = np.rint(plane)
        if np.abs(plane - rounded).max() > _ROUNDING:
            return None
        whole[:] = rounded
    return labels


def _of_scaled_labels(values: Values) -> Labels:
    """Number the values of a mask that was divided, such as by 255."""
    levels = np.unique(values[values > 0])
    numbers = _whole(levels[None] * 255) if levels[-1] < 1 / _FEW_LABELS else None
    if numbers is None or not numbers.all():
        numbers = np.arange(1, len(levels) + 1, dtype=np.int32)
    return np.append(np.int32(0), numbers)[np.searchsorted(levels, values, "right")]


def _is_blurred(values: Values) -> bool:
    """Say whether most values above 0, or most of those near the top, occur only along edges."""
    high = values.max()
    if all(((plane <= 0) | (plane == high)).all() for plane in values):
        return False
    values = values[_box(values > 0)]
    levels, counts = np.unique(values[values > 0], return_counts=True)
    if len(levels) > _MAX_LABELS and _whole(levels[None]) is None:
        return True
    touches_another = np.zeros(values.shape, bool)
    for axis in range(values.ndim):
        along, touches = np.moveaxis(values, axis, 0), np.moveaxis(touches_another, axis, 0)
        differ = (along[1:] != along[:-1]) & (along[1:] > 0) & (along[:-1] > 0)
        touches[1:] |= differ
        touches[:-1] |= differ
    touching = np.bincount(np.searchsorted(levels, values[touches_another]), minlength=len(levels))
    is_edge = touching >= _EDGE_SHARE * counts
    # JPEG of a high quality leaves isolated specks on the background, and ripples in the region.
    ripples = is_edge[(levels >= 0.9 * high) & (levels < high)]
    return bool(is_edge.mean() >= 0.5 or (len(ripples) and ripples.mean() >= 0.5))


def _cut_at_half(values: Values, path: Path) -> Labels:
    """Return the one region of a blurred mask, with the value that it was drawn in as its label."""
    high = float(values.max())
    # Splines and JPEG overshoot at an edge, and a small region stays below its true value.
    level = float(np.median(values[values >= 0.75 * high]))
    level = next((white for white in _WHITES if 0.6 * white <= level <= 1.2 * white), level)
    region = values > _CUT * level
    if values.min() < -level / 2 or not _is_only_edge(values, region, level):
        raise UnreadableError(
            path,
            "It is not a mask of one region on a background of 0: it holds an image, or several "
            f"labels that have been blurred into each other. {_SAVE_EXACTLY}",
        )
    return region * np.int32(max(round(level), 1))


def _is_only_edge(values: Values, region: NDArray[np.bool_], level: float) -> bool:
    """Say whether the values outside a region are just its blurred edge.

    An edge lies next to the region, and its values rise steeply. Other values belong to a fainter
    label or to an image, which the cut would silently lose.
    """
    from scipy import ndimage

    box = _box(values > 0.05 * level)
    values, region = values[box], region[box]
    outside = ~region & (values > 0.05 * level)
    # Along the slices, the edge of a thick slice that was interpolated is long and gentle.
    window = (min(len(values), 5), 3, 3)
    spread = ndimage.maximum_filter(values, window) - ndimage.minimum_filter(values, window)
    even = outside & (spread < 0.3 * values)
    far = outside & (values > 0.1 * level) & ~ndimage.maximum_filter(region, (window[0], 9, 9))
    size = np.count_nonzero(region)
    return bool(np.count_nonzero(even) <= 0.05 * size and np.count_nonzero(far) <= 0.1 * size)


def _box(marked: NDArray[np.bool_]) -> tuple[slice, ...]:
    """Return the bounding box of the marked voxels, with a margin of one voxel."""
    others = (tuple({0, 1, 2} - {axis}) for axis in range(3))
    indices: list[NDArray[Any]] = [np.flatnonzero(marked.any(axes)) for axes in others]
    return tuple(slice(max(index[0] - 1, 0), index[-1] + 2) for index in indices)
