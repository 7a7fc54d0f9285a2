"""The order in which the possible meanings of stored values are tried."""

import math
from pathlib import Path
from typing import NamedTuple

import numpy as np

from covnet.imaging.refusal import UnreadableError
from covnet.imaging.units.damage import refuse_flat_lungs, refuse_wrapped_bytes, unknown_unit_error
from covnet.imaging.units.offsets import is_hu, offset_by_air, offset_by_tissue, shift_, unwrap_
from covnet.imaging.units.peaks import (
    LUNG,
    LUNG_TO_FAT,
    TRUE_AIR,
    Peaks,
    Values,
    find_peaks,
    has_dark_corners,
    sample_of,
    shows_air,
    shows_lung,
)
from covnet.imaging.units.scales import in_a_lung_window, unscale_by_peaks_, unscale_exactly_
from covnet.imaging.window import AIR

_WHITES = tuple(2**bits - 1 for bits in (1, 8, 10, 12, 14, 16))
# Digital phantoms, such as the IBSI's, hold a few small numbers that stand for HU.
_MAX_PHANTOM_LEVEL = 15
_MAX_Z_SCORE_RANGE = 30
_MAX_FAT = -30  # HU


class Units(NamedTuple):
    """What values mean, once they have been converted.

    Attributes:
        hu: Whether they are HU. Otherwise they are grey levels in [0, 1].
        notes: What was done to them.
        estimated: Whether the HU are estimates from the peaks of air and soft tissue.
    """

    hu: bool
    notes: tuple[str, ...] = ()
    estimated: bool = False


_UNSCALED = Units(
    True, ("The values were scaled, so HU were estimated from air and soft tissue.",), True
)


def _is_unusual(offset: int) -> bool:
    return bool(offset % 1000 and offset % 1024)


def _shifted_(values: Values, offset: int, peaks: Peaks | None, notes: tuple[str, ...]) -> Units:
    """Subtract an offset. An unusual one was measured, so the HU are then estimates."""
    return Units(True, notes + shift_(values, offset, peaks), _is_unusual(offset))


def check_hu_(values: Values, path: Path) -> Units:
    """Take values that a header calls HU as such, unless their peaks plainly lie elsewhere."""
    sample = sample_of(values)
    notes = unwrap_(values, float(sample.min()), float(sample.max()))
    peaks = find_peaks(values)
    if peaks and abs(peaks.dark - TRUE_AIR) > -LUNG and is_hu(values, peaks, path):
        return _shifted_(values, offset_by_air(peaks), peaks, notes)
    return Units(True, notes)


def image_units_(values: Values, path: Path) -> Units:
    """Bring a deep image to HU or to [0, 1], in place.

    One image is a part of a scan, and estimates would differ from one slice to the next. So only
    round offsets are tried, and grey levels are taken as windowed already.
    """
    low, high = _range(values, path)
    whites = [white for white in _WHITES if low >= 0 and high <= white]
    # Values within 8 bits cannot be HU. Nor can 10-bit values that are clipped at 1023.
    if not (whites and (whites[0] <= 255 or high == 1023)):
        notes = unwrap_(values, low, high)
        peaks = find_peaks(values)
        if peaks and is_hu(values, peaks, path):
            offset = offset_by_air(peaks)
            if _is_unusual(offset):
                raise UnreadableError(
                    path,
                    f"Its values look like HU with an unusual offset, about {offset}. Remove the "
                    "offset, or save the whole scan as one volume.",
                )
            return _shifted_(values, offset, peaks, notes)
        # Grey levels of 12 bits or more are accepted in any window, so their lungs are not checked.
        if not whites or notes or np.quantile(sample_of(values), 0.95) < 2**11:
            refuse_flat_lungs(values, path)
        if (usual := offset_by_tissue(values, peaks)) is not None:
            return _shifted_(values, usual, peaks, notes)
        if not whites or notes:
            return _other_than_a_chest(values, peaks, path)
    values /= whites[0]
    return Units(False)


def volume_units_(values: Values, path: Path) -> Units:
    """Bring a volume that states no unit to HU or to [0, 1], in place, by one decision for all."""
    low, high = _range(values, path)
    if white := next((white for white in (1, 255) if low >= 0 and high <= white), None):
        refuse_wrapped_bytes(values, path)
        refuse_flat_lungs(values, path)
        peaks = find_peaks(values)
        if in_a_lung_window(values, peaks, white):
            values /= white
            return Units(False)
        if peaks is None:
            raise unknown_unit_error(values, path)
        if not unscale_exactly_(values, peaks):
            unscale_by_peaks_(values, peaks, path)
        return _UNSCALED

    notes = unwrap_(values, low, high)
    peaks = find_peaks(values)
    if peaks and is_hu(values, peaks, path):
        return _shifted_(values, offset_by_air(peaks), peaks, notes)
    refuse_flat_lungs(values, path)
    if unscale_exactly_(values, peaks):
        return _UNSCALED
    if (offset := offset_by_tissue(values, peaks)) is not None:
        return _shifted_(values, offset, peaks, notes)
    if peaks and not shows_lung(peaks):
        unscale_by_peaks_(values, peaks, path)
        return _UNSCALED
    return _other_than_a_chest(values, peaks, path)


def stored_hu_(values: Values, path: Path) -> Units:
    """Bring a scan of any part of the body, or a small crop of one, to HU, in place.

    A scan that shows air and soft tissue is judged as any volume is. Without those two peaks,
    nothing can be estimated, so the values are HU as stored unless they must be grey levels.
    """
    low, high = _range(values, path)
    if low >= 0 and high <= 255:
        return Units(hu=1 < high <= _MAX_PHANTOM_LEVEL)
    # Grey levels are never negative. HU with an offset are hardly ever, except for their padding.
    sample = sample_of(values)
    has_fat_or_lung = np.mean((sample >= AIR) & (sample < _MAX_FAT)) > 0.001
    is_soft_tissue = low < 0 and high - low > _MAX_Z_SCORE_RANGE and high < -LUNG
    peaks = find_peaks(values)
    shows_body = peaks and shows_air(peaks) and has_dark_corners(values, peaks)
    if (has_fat_or_lung or is_soft_tissue) and not shows_body:
        return Units(True)
    return volume_units_(values, path)


def _range(values: Values, path: Path) -> tuple[float, float]:
    low, high = float(values.min()), float(values.max())
    if not math.isfinite(high - low):
        raise UnreadableError(path, "Some of its values are NaN or infinite. Export it again.")
    return low, high


def _other_than_a_chest(values: Values, peaks: Peaks | None, path: Path) -> Units:
    """Grey levels are never far below zero, so such values are HU unless peaks contradict it."""
    if np.mean(sample_of(values) <= LUNG) < 0.01 or (
        peaks and peaks.tissue - peaks.dark >= LUNG_TO_FAT
    ):
        raise unknown_unit_error(values, path)
    return Units(True)
