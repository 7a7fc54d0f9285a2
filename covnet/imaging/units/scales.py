"""Volumes that were scaled by a window, or by their own extremes or variance."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from covnet.imaging.units.damage import shows_aerated_lungs, unknown_unit_error
from covnet.imaging.units.peaks import (
    MUSCLE,
    TRUE_AIR,
    Peaks,
    Values,
    floor_hu,
    has_dark_corners,
    sample_of,
    shows_air,
)

# The usual lung windows put air below the first share of white, and soft tissue above the second.
_MAX_AIR_GREY, _MIN_TISSUE_GREY = 0.35, 0.78
_MIN_LEVELS = 48  # from air to soft tissue


def in_a_lung_window(values: Values, peaks: Peaks | None, white: int) -> bool:
    """Whether grey levels from 0 to `white` can be used as they are."""
    # A window makes all bone white, so its top value is common. In a volume that was scaled by its
    # own extremes, the top value is as rare as the next one.
    levels, counts = np.unique(sample_of(values), return_counts=True)
    deep = np.any(np.diff(levels) < white / 512)
    rare = counts[-1] <= (3 * counts[-2] + 2 if deep else counts.sum() / 2000)
    by_extremes = rare and values.min() == 0 and values.max() == white
    if peaks is None:
        return not (by_extremes and np.median(sample_of(values)) > _MAX_AIR_GREY * white)
    air, tissue = peaks.dark / white, peaks.tissue / white
    return (0.08 if by_extremes else 0) <= air <= _MAX_AIR_GREY and tissue >= _MIN_TISSUE_GREY


def unscale_exactly_(values: Values, peaks: Peaks | None) -> bool:
    """Undo a linear scale if the values were whole HU, so that their levels lie 1 HU apart."""
    levels = np.unique(sample_of(values)).astype(float)
    if not (peaks and has_dark_corners(values, peaks) and (step := _common_step(levels))):
        return False
    if step == 1 or not shows_air(
        peaks._replace(dark=peaks.dark / step, tissue=peaks.tissue / step)
    ):
        return False
    air = peaks.dark
    if peaks.floor is not None:
        air = peaks.floor + step * (TRUE_AIR - floor_hu((air - peaks.floor) / step))
    _unscale_(values, levels[0] + step * round((air - levels[0]) / step), step)
    return True


def unscale_by_peaks_(values: Values, peaks: Peaks, path: Path) -> None:
    """Undo a linear scale by taking the peaks as air and muscle, if lungs lie between them."""
    distance = peaks.tissue - peaks.dark
    aerated = shows_aerated_lungs(values, peaks)
    levels = np.unique(sample_of(values))
    fine = np.sum((levels > peaks.dark) & (levels < peaks.tissue)) >= _MIN_LEVELS
    if not (aerated and fine and has_dark_corners(values, peaks)) or _is_cyclic(values, peaks):
        raise unknown_unit_error(values, path)
    _unscale_(values, peaks.dark, distance / (MUSCLE - TRUE_AIR))


def _is_cyclic(values: Values, peaks: Peaks) -> bool:
    """Whether bytes have wrapped around: the top values are neither rare nor clipped to one."""
    levels, counts = np.unique(sample_of(values), return_counts=True)
    valley = np.abs(2 * levels - peaks.dark - peaks.tissue) < (peaks.tissue - peaks.dark) / 3
    if len(levels) > 256 or not valley.any():
        return False
    return bool(counts[-16:-1].mean() > max(counts[-1] / 3, np.median(counts[valley]) / 2))


def _unscale_(values: Values, air: float, step: float) -> None:
    values -= air
    values /= step
    values += TRUE_AIR


def _common_step(levels: NDArray[np.float64]) -> float | None:
    """The step of which all differences between sorted levels are multiples, if there is one."""
    gaps = np.diff(levels)
    single = gaps[gaps < 1.5 * gaps.min()].mean()
    counts = gaps / single
    return (
        float(gaps.sum() / counts.round().sum())
        if np.abs(counts - counts.round()).max() < 0.1
        else None
    )
