"""The series rule: which series of a study shows the lungs best."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from covnet.imaging.dicom.frames import decode
from covnet.imaging.dicom.headers import Header
from covnet.imaging.dicom.pixels import series_units_
from covnet.imaging.refusal import UnreadableError
from covnet.imaging.window import LUNG_WINDOW

Series = list[Header]

_PROBES = 16
_PROBE_SIDE = 128
_LUNG_HU = (-980, -400)
# The shares of the best series' measures that another series must reach to remain a candidate.
_MIN_WIDEST_SHARE, _MIN_VOLUME_SHARE, _MIN_GRAIN_SHARE = 0.5, 0.7, 0.5
# The sharp kernels of GE and in plain words, of Siemens, of Canon and of Philips.
_LUNG_KERNEL = re.compile(r"LUNG|\b[BIHU][A-Z]?[5-9]\d[A-Z]?|\bFC[58]\d|^(Y[A-D]|L)$")
_BONE_KERNEL = re.compile(r"BONE|SHARP|EDGE|\bFC3\d|^[DE]$")


class _Probe(NamedTuple):
    """What a few slices tell about a series.

    Attributes:
        widest: The largest area of lung in one slice, in mm².
        volume: The volume of lung, in mm³.
        grain: The mean difference between neighbouring pixels, which a sharp kernel raises.
    """

    widest: float
    volume: float
    grain: float


_Probed = tuple[Series, _Probe | None]


def best_series(candidates: Sequence[Series]) -> tuple[Series, str]:
    """Choose among the axial CT series of one study. Only a few slices of each are decoded.

    Returns:
        The series, and its `Scan.sharp_kernel`.
    """
    if len(candidates) == 1:
        return candidates[0], _sharp_kernel(candidates[0])
    remaining = [(series, _probe(series)) for series in candidates]
    remaining = _near_best(remaining, lambda probe: probe.widest, _MIN_WIDEST_SHARE)
    remaining = _near_best(remaining, lambda probe: probe.volume, _MIN_VOLUME_SHARE)
    # This comes before the sharpness, because images at a low energy are noisy and so look sharp.
    best_values = max(_quality_of_values(series) for series, _ in remaining)
    remaining = [pair for pair in remaining if _quality_of_values(pair[0]) == best_values]
    sharpest = remaining
    if not any(series[0].kernel for series in candidates):
        sharpest = _near_best(remaining, lambda probe: probe.grain, _MIN_GRAIN_SHARE)
    best = max((series for series, _ in sharpest), key=_merit)
    return best, "unnamed" if len(sharpest) < len(remaining) else _sharp_kernel(best)


def _near_best(
    probed: list[_Probed], measure: Callable[[_Probe], float], share: float
) -> list[_Probed]:
    """Keep the series whose measure reaches a share of the highest.

    A series that cannot be decoded is kept too, so that a worse one never silently replaces it.
    """
    enough = share * max((measure(probe) for _, probe in probed if probe), default=0)
    return [(series, probe) for series, probe in probed if not probe or measure(probe) >= enough]


def _quality_of_values(series: Series) -> tuple[float, ...]:
    """Return a key that is highest for 16-bit, conventional HU."""
    first = series[0]
    deviation = min(header.spectrum.deviation for header in series)
    return first.encoding.layout["bits_allocated"] > 8, first.unit in ("", "HU"), -deviation


def _merit(series: Series) -> tuple[int, ...]:
    first = series[0]
    sharp = 2 if _LUNG_KERNEL.search(first.kernel) else bool(_BONE_KERNEL.search(first.kernel))
    slices = len({header.place for header in series})
    usual_voltage = first.spectrum.has_usual_voltage
    return sharp, first.chest, slices, usual_voltage, first.original, -first.series_number


def _sharp_kernel(series: Series) -> str:
    """Return the part of a kernel's name that shows it to be sharp. Other text is never copied."""
    kernel = series[0].kernel
    match = _LUNG_KERNEL.search(kernel) or _BONE_KERNEL.search(kernel)
    return match[0] if match else ""


def _probe(series: Series) -> _Probe | None:
    """Measure evenly spread slices; None if none of them can be decoded."""
    first = series[0]
    alike = {header.place: header for header in series if header.shape == first.shape}
    slices = sorted(alike.values(), key=lambda header: header.plane.depth)
    count = min(len(slices), _PROBES)
    planes = []
    for index in range(count):
        with suppress(UnreadableError):
            planes.append(decode(slices[(2 * index + 1) * len(slices) // (2 * count)]))
    if not planes:
        return None
    values = np.stack(planes)
    try:
        in_hu = series_units_(values, [first], first.path).hu
    except UnreadableError:
        return _Probe(0, 0, 0)
    if not in_hu:
        values = values * np.float32(np.ptp(LUNG_WINDOW)) + LUNG_WINDOW[0]
    areas = [_lung_share(plane) * plane.size * first.plane.area for plane in values]
    span = slices[-1].plane.depth - slices[0].plane.depth
    length = span * len(slices) / (len(slices) - 1) if span else first.thickness or 1
    grain = np.abs(np.diff(values[:, ::4].clip(*LUNG_WINDOW))).sum() / values[:, ::4].size
    return _Probe(max(areas), sum(areas) / len(areas) * length, float(grain))


def _lung_share(hu: NDArray[np.float32]) -> float:
    """The share of a slice that is as dense as lung and lies within the body."""
    # Means of blocks are alike for a sharp, noisy kernel and a soft one.
    size = max(min(hu.shape) // _PROBE_SIDE, 1)
    rows, columns = (length // size for length in hu.shape)
    small = hu[: rows * size, : columns * size].reshape(rows, size, columns, size).mean((1, 3))
    tissue = small > _LUNG_HU[1]
    # The table's foam is as dense as lung, but its shell is thinner than any part of the body.
    body = ndimage.binary_opening(tissue, np.ones((rows // 40 + 1,) * 2))
    sides = sum(
        np.flip(np.logical_or.accumulate(np.flip(body, axis), axis), axis).astype(int)
        + np.logical_or.accumulate(body, axis)
        for axis in (0, 1)
    )
    # A small field of view cuts through the lungs, which then have the body on three sides.
    return float(np.mean((small > _LUNG_HU[0]) & ~tissue & (sides >= 3)))
