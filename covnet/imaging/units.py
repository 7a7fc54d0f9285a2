"""What stored values mean: Hounsfield units (HU), shifted or scaled HU, or grey levels."""

import math
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from covnet.imaging.peaks import Peaks, Values, find_peaks, sample_of
from covnet.imaging.refusal import UnreadableError
from covnet.imaging.window import AIR

# Hounsfield units.
_TRUE_AIR = -1000
_LUNG = -500
_MUSCLE = 40
_SOFT_TISSUE = 200
_DENSE_BONE = 2000
_AIR_TO_TISSUE = (985, 1130)
_LUNG_TO_FAT = 650
_AIR_ERROR = 12  # how far from -1000 a calibrated scanner's air is measured
_AIR_DRIFT = (-40, 120)  # how far it may lie before the values count as shifted

# Unsigned formats hold HU shifted by the usual intercept, or by half their range.
_USUAL_OFFSETS = (0, 1024, 32768)
# The usual lung windows put air below the first share of white, and soft tissue above the second.
_LUNG_WINDOWS = (0.35, 0.78)
_WHITES = tuple(2**bits - 1 for bits in (1, 8, 10, 12, 14, 16))
_MIN_LEVELS = 48  # from air to soft tissue
_EXPORT = "Export the CT in HU, or as 0 to 255 in a lung window."


class Units(NamedTuple):
    """Whether values are now HU or else grey levels in [0, 1], and what was done to them."""

    hu: bool
    notes: tuple[str, ...] = ()


def check_hu_(values: Values) -> Units:
    """Take values that a header calls HU as such, unless their peaks plainly lie elsewhere."""
    notes = _unwrap_(values, 2**16)
    peaks = find_peaks(values)
    if peaks and abs(peaks.dark - _TRUE_AIR) > _SOFT_TISSUE and _is_hu(values, peaks):
        notes += _shift_(values, _offset_by_air(peaks), peaks)
    return Units(True, notes)


def image_units_(values: Values, path: Path) -> Units:
    """Bring a deep image to HU or to [0, 1], in place.

    One image is a part of a scan, and estimates would differ from one slice to the next. So only
    round offsets are tried, and grey levels are taken as windowed already.
    """
    low, high = _range(values, path)
    whites = [white for white in _WHITES if low >= 0 and high <= white]
    if not (whites and (whites[0] <= 255 or high == 1023)):
        notes = _unwrap_(values, 2**16) or _unwrap_(values, 2**12)
        peaks = find_peaks(values)
        if peaks and _is_hu(values, peaks):
            offset = _offset_by_air(peaks)
            if offset % 1000 and offset % 1024:
                raise UnreadableError(
                    path,
                    f"Its values look like HU with an unusual offset, about {offset}. Remove the "
                    "offset, or save the whole scan as one volume.",
                )
            return Units(True, notes + _shift_(values, offset, peaks))
        if not whites or notes or np.quantile(sample_of(values), 0.95) < AIR + 3000:
            _refuse_flat_lungs(values, path)
        if (usual := _offset_by_tissue(values, peaks)) is not None:
            return Units(True, notes + _shift_(values, usual, None))
        if not whites or notes:
            return _other_than_a_chest(values, peaks, path)
    values /= whites[0]
    return Units(False)


def volume_units_(values: Values, path: Path) -> Units:
    """Bring a volume that states no unit to HU or to [0, 1], in place, by one decision for all."""
    low, high = _range(values, path)
    if white := next((white for white in (1, 255) if low >= 0 and high <= white), None):
        _refuse_wrapped_bytes(values, path)
        _refuse_flat_lungs(values, path)
        peaks = find_peaks(values)
        air, tissue = _LUNG_WINDOWS
        if peaks and (peaks.dark > air * white or peaks.tissue < tissue * white):
            return _rescale_(values, peaks, path)
        values /= white
        return Units(False)

    notes = _unwrap_(values, 2**16) or _unwrap_(values, 2**12)
    peaks = find_peaks(values)
    if peaks and _is_hu(values, peaks):
        return Units(True, notes + _shift_(values, _offset_by_air(peaks), peaks))
    _refuse_flat_lungs(values, path)
    if (offset := _offset_by_tissue(values, peaks)) is not None:
        return Units(True, notes + _shift_(values, offset, None))
    if peaks and not _shows_lung(peaks):
        return _rescale_(values, peaks, path)
    return _other_than_a_chest(values, peaks, path)


def _range(values: Values, path: Path) -> tuple[float, float]:
    low, high = float(values.min()), float(values.max())
    if not math.isfinite(high - low):
        raise UnreadableError(path, "Some of its values are NaN or infinite. Export it again.")
    return low, high


def _unwrap_(values: Values, modulus: int) -> tuple[str, ...]:
    """Undo a cast between signed and unsigned, which parts the values into two distant groups."""
    sample = sample_of(values)
    low, high = sample.min(), sample.max()
    if not 0.9 * modulus < high - low < modulus:
        return ()
    place = (sample - low) / modulus
    upper = place > 0.7
    noisy = all(len(np.unique(sample[group])) > 16 for group in (upper, ~upper))
    if not noisy or np.mean((place > 0.45) & ~upper) > 0.001:
        return ()
    for plane in values:
        plane[plane > low + 0.7 * modulus] -= modulus
    return ("Values that an integer cast had wrapped around were restored.",)


def _shows_air(peaks: Peaks) -> bool:
    return _AIR_TO_TISSUE[0] <= peaks.tissue - peaks.dark <= _AIR_TO_TISSUE[1]


def _shows_lung(peaks: Peaks) -> bool:
    return _LUNG_TO_FAT <= peaks.tissue - peaks.dark <= _AIR_TO_TISSUE[1]


def _is_hu(values: Values, peaks: Peaks) -> bool:
    """Whether the peaks are those of air and soft tissue, in HU with any offset."""
    return _shows_air(peaks) and (
        _offset_by_air(peaks) in _USUAL_OFFSETS or _has_dark_corners(values, peaks)
    )


def _has_dark_corners(values: Values, peaks: Peaks) -> bool:
    """Inverted values have two peaks at the same distance, but their air is bright."""
    corners = values[np.ix_(*[[0, -1]] * values.ndim)]
    return bool(np.mean(corners < (peaks.dark + peaks.tissue) / 2) >= 0.5)


def _offset_by_air(peaks: Peaks) -> int:
    """What was added to HU. A round number that fits is more exact than the measured air."""
    measured = peaks.dark - _TRUE_AIR
    by_1000, by_1024 = (unit * round(measured / unit) for unit in (1000, 1024))
    if by_1000 and abs(measured - by_1000) <= min(8, abs(measured - by_1024)):
        return by_1000
    least, most = _AIR_DRIFT if by_1024 in _USUAL_OFFSETS else (-_AIR_ERROR, _AIR_ERROR)
    if least <= measured - by_1024 <= most:
        return by_1024
    if peaks.floor is None:
        return round(measured)
    # Scanners clip at -1024, and scripts at -1000.
    return round(peaks.floor - (AIR if peaks.dark - peaks.floor > _AIR_ERROR else _TRUE_AIR))


def _offset_by_tissue(values: Values, peaks: Peaks | None) -> int | None:
    """The multiple of 1024 that puts soft tissue near zero, in a scan that shows little air."""
    sample = sample_of(values)
    by_peak = [1024 * round(peaks.tissue / 1024)] if peaks and _shows_lung(peaks) else []
    for offset in (*_USUAL_OFFSETS, *by_peak):
        hu = sample - offset
        air, tissue = np.mean((hu >= AIR) & (hu <= _LUNG)), np.mean(np.abs(hu) <= _SOFT_TISSUE)
        chest = min(air, tissue) >= 0.05 or (tissue >= 0.6 and hu.min() <= -_SOFT_TISSUE / 2)
        on_peak = peaks is None or abs(peaks.tissue - offset - _MUSCLE) <= 160
        if chest and on_peak and np.mean(hu > _DENSE_BONE) <= 0.01:
            return offset
    return None


def _shift_(values: Values, offset: int, peaks: Peaks | None) -> tuple[str, ...]:
    """Subtract an offset; `peaks` are given if their dark one is air."""
    notes = []
    if offset:
        values -= offset
        notes.append(f"An offset of {offset} was removed from the values to get HU.")
    if peaks and abs((air := peaks.dark - offset) - _TRUE_AIR) > -_AIR_DRIFT[0]:
        notes.append(f"Air lies at {air:.0f} HU, where {_TRUE_AIR} is expected.")
    return tuple(notes)


def _rescale_(values: Values, peaks: Peaks, path: Path) -> Units:
    """Bring values back to HU from a linear scale, such as that of their own extremes."""
    if not _has_dark_corners(values, peaks):
        raise _neither(values, path)
    levels = np.unique(sample_of(values)).astype(float)
    step = _common_step(levels)
    if step and _shows_air(steps := Peaks(peaks.dark / step, peaks.tissue / step, None)):
        # They were whole HU, so that the step between two levels is exactly one.
        air = steps.dark
        if peaks.floor is not None:
            floor = peaks.floor / step
            air = floor + (_TRUE_AIR - AIR) * (air - floor > _AIR_ERROR)
        air = levels[0] / step + round(air - levels[0] / step)
    else:
        distance = peaks.tissue - peaks.dark
        lungs, _ = _enclosed(values, peaks.dark + 0.5 * distance)
        aerated = len(lungs) and 0.03 < (np.median(lungs) - peaks.dark) / distance < 0.4
        if not aerated or np.sum((levels > peaks.dark) & (levels < peaks.tissue)) < _MIN_LEVELS:
            raise _neither(values, path)
        step = distance / (_MUSCLE - _TRUE_AIR)
        air = peaks.dark / step
    values /= step
    values += _TRUE_AIR - air
    return Units(True, ("The values were scaled. HU were estimated from air and soft tissue.",))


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


def _enclosed(values: Values, dark: float) -> tuple[Values, float]:
    """The dark values inside the body and their share of it, in the view that shows most."""
    from scipy import ndimage

    views = []
    for axis in np.flatnonzero(values.size // np.array(values.shape) > max(values.shape)):
        length = values.shape[axis]
        planes = np.moveaxis(values, axis, 0)[length // 5 : length - length // 5 : length // 8 + 1]
        planes = planes[:, :: planes.shape[1] // 256 + 1, :: planes.shape[2] // 256 + 1]
        body = np.stack([ndimage.binary_fill_holes(plane > dark) for plane in planes])
        inside = planes[body & (planes <= dark)]
        views.append((inside, len(inside) / max(body.sum(), 1)))
    inside, share = max(views, key=lambda view: view[1], default=(values[:0].ravel(), 0))
    return (inside, share) if share >= 0.05 else (inside[:0], 0)


def _refuse_flat_lungs(values: Values, path: Path) -> None:
    sample = sample_of(values)
    floor = sample.min()
    if not len(rest := sample[sample > floor]) or len(rest) > 0.95 * len(sample):
        return
    lungs, _ = _enclosed(values, floor + 0.25 * (np.quantile(rest, 0.75) - floor))
    if len(lungs) and np.mean(lungs <= floor) > 0.5:
        raise UnreadableError(
            path,
            "Its lungs are flat black: a soft-tissue window or an unsigned cast has cut off "
            f"their values. {_EXPORT}",
        )


def _refuse_wrapped_bytes(values: Values, path: Path) -> None:
    line = values.reshape(-1)
    jumps = np.abs(sample_of(line[1:]) - sample_of(line[:-1])) > 200
    if len(jumps) and jumps.mean() > 0.03:
        raise UnreadableError(
            path, f"Its values were wrapped around by a cast to 8 bits. {_EXPORT}"
        )


def _other_than_a_chest(values: Values, peaks: Peaks | None, path: Path) -> Units:
    """Grey levels are never far below zero, so such values are HU unless peaks contradict it."""
    if np.mean(sample_of(values) <= _LUNG) < 0.01 or (
        peaks and peaks.tissue - peaks.dark >= _LUNG_TO_FAT
    ):
        raise _neither(values, path)
    return Units(True)


def _neither(values: Values, path: Path) -> UnreadableError:
    return UnreadableError(
        path,
        f"Its values, {values.min():g} to {values.max():g}, are neither a chest CT's Hounsfield "
        f"units nor grey levels in a lung window. {_EXPORT}",
    )
