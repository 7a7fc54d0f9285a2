"""Hounsfield units (HU) that were shifted, or wrapped around by an integer cast."""

from pathlib import Path

import numpy as np

from covnet.imaging.refusal import UnreadableError
from covnet.imaging.units.damage import EXPORT, shows_aerated_lungs
from covnet.imaging.units.peaks import (
    AIR_ERROR,
    LUNG,
    MUSCLE,
    SOFT_TISSUE,
    TRUE_AIR,
    Peaks,
    Values,
    floor_hu,
    has_dark_corners,
    sample_of,
    shows_air,
    shows_lung,
)
from covnet.imaging.window import AIR

# Unsigned formats hold HU shifted by the usual intercept, or by half their range.
_USUAL_OFFSETS = (0, 1024, 32768)
_AIR_DRIFT = (-40, 120)  # how far from -1000 HU air may lie before another offset is assumed
_DENSE_BONE = 2000
_NOISE_LEVELS = 16
_CT_RANGE = 8192  # from the lowest padding to metal


def unwrap_(values: Values, low: float, high: float) -> tuple[str, ...]:
    """Undo a cast between signed and unsigned, which parts the values into two distant groups.

    Args:
        values: What to mend in place.
        low: Their minimum, which a sample may miss.
        high: Their maximum.
    """
    for modulus in (size for size in (2**12, 2**16) if 0.9 * size < high - low < size):
        sample, limit = np.append(sample_of(values), [low, high]), low + 0.7 * modulus
        lower, upper = sample[sample <= limit], sample[sample > limit]
        fewer, more = sorted(len(np.unique(group)) for group in (lower, upper))
        if modulus > _CT_RANGE:
            # It may be only the padding that has wrapped. But if the upper group is just the
            # highest value, those are saturated pixels.
            plausible = more > _NOISE_LEVELS and upper.min() < modulus - 1
        else:
            # Metal reaches the top of 12 bits too, but is rare, unlike air and lung.
            plausible = fewer > _NOISE_LEVELS and len(upper) > 0.2 * len(sample)
        span = np.quantile(lower, 0.999) - (upper.min() - modulus)
        if plausible and span < min(_CT_RANGE, 0.75 * modulus):
            for plane in values:
                plane[plane > limit] -= modulus
            return ("Values that an integer cast had wrapped around were restored.",)
    return ()


def is_hu(values: Values, peaks: Peaks, path: Path) -> bool:
    """Whether the peaks are those of air and soft tissue, in HU with any offset."""
    if not shows_air(peaks):
        return False
    offset = offset_by_air(peaks)
    # In a small field of view, lung and contrast agent can be mistaken for shifted air and tissue.
    doubtful = any(0 < offset - usual < -LUNG for usual in _USUAL_OFFSETS)
    if doubtful and not shows_aerated_lungs(values, peaks):
        return False
    if has_dark_corners(values, peaks):
        return True
    below = peaks.dark - sample_of(values)
    if np.mean((below > SOFT_TISSUE) & (below < -LUNG)) > 0.003:  # Inverted, bone is darkest.
        raise UnreadableError(path, f"Its values are inverted: air is bright. {EXPORT}")
    return offset in _USUAL_OFFSETS


def offset_by_air(peaks: Peaks) -> int:
    """What was added to HU. A round number that fits is more exact than the measured air."""
    measured = peaks.dark - TRUE_AIR
    by_1000, by_1024 = (unit * round(measured / unit) for unit in (1000, 1024))
    # An offset of 1024 is far commoner, so 1000 is chosen only if much air shows it.
    has_much_air = peaks.dark_share >= 0.08
    if by_1000 and has_much_air and abs(measured - by_1000) <= min(8, abs(measured - by_1024)):
        return by_1000
    least, most = _AIR_DRIFT if by_1024 in _USUAL_OFFSETS else (-AIR_ERROR, AIR_ERROR)
    if least <= measured - by_1024 <= most:
        return by_1024
    if peaks.floor is None:
        return round(measured)
    return round(peaks.floor - floor_hu(peaks.dark - peaks.floor))


def offset_by_tissue(values: Values, peaks: Peaks | None) -> int | None:
    """The multiple of 1024 that puts soft tissue near zero, in a scan that shows little air."""
    sample = sample_of(values)
    by_peak = [1024 * round(peaks.tissue / 1024)] if peaks and shows_lung(peaks) else []
    for offset in (*_USUAL_OFFSETS, *by_peak):
        hu = sample - offset
        air, tissue = np.mean((hu >= AIR) & (hu <= LUNG)), np.mean(np.abs(hu) <= SOFT_TISSUE)
        chest = min(air, tissue) >= 0.05 or (tissue >= 0.6 and hu.min() <= -SOFT_TISSUE / 2)
        on_peak = peaks is None or abs(peaks.tissue - offset - MUSCLE) <= 160
        if chest and on_peak and np.mean(hu > _DENSE_BONE) <= 0.01:
            return offset
    return None


def shift_(values: Values, offset: int, peaks: Peaks | None) -> tuple[str, ...]:
    """Subtract an offset, and note if soft tissue then has implausible HU."""
    notes = []
    if offset:
        values -= offset
        notes.append(f"An offset of {offset} was removed from the values to get HU.")
    if peaks and shows_lung(peaks) and (tissue := peaks.tissue - offset) > MUSCLE + 70:
        notes.append(f"Soft tissue lies at {tissue:.0f} HU, where about {MUSCLE} is expected.")
    return tuple(notes)
