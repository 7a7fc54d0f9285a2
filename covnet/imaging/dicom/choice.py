"""The series rule: which series of a study shows the lungs best."""

import re
from collections.abc import Sequence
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
# The share of the best series' measure that another must reach to stay in the choice.
_ENOUGH = {"widest": 0.5, "volume": 0.7}
_ENOUGH_GRAIN = 0.5
# The sharp kernels of GE and in plain words, of Siemens, of Canon and of Philips.
_LUNG_KERNEL = re.compile(r"LUNG|\b[BIHU][A-Z]?[5-9]\d|\bFC[58]\d|^(Y[A-D]|L)$")
_BONE_KERNEL = re.compile(r"BONE|SHARP|EDGE|\bFC3\d|^[DE]$")


class _Probe(NamedTuple):
    """What a few slices tell about a series.

    Attributes:
        widest: The most mm² of lung in one slice.
        volume: The mm³ of lung.
        grain: The mean difference between neighbouring pixels, which a sharp kernel raises.
    """

    widest: float
    volume: float
    grain: float


def best_series(candidates: Sequence[Series]) -> Series:
    """Choose among the axial CT series of one study. Only a few slices of each are decoded."""
    if len(candidates) == 1:
        return candidates[0]
    left = [(series, _probe(series)) for series in candidates]
    named = any(series[0].kernel for series in candidates)
    for measure, share in (_ENOUGH if named else _ENOUGH | {"grain": _ENOUGH_GRAIN}).items():
        enough = share * max((getattr(probe, measure) for _, probe in left if probe), default=0)
        # A series that cannot be decoded stays in, so that no lesser one silently stands in.
        left = [
            (one, probe) for one, probe in left if not probe or getattr(probe, measure) >= enough
        ]
    return max((series for series, _ in left), key=_merit)


def _merit(series: Series) -> tuple[int, ...]:
    first = series[0]
    in_hu = first.encoding.layout["bits_allocated"] > 8, first.unit in ("", "HU")
    sharp = 2 if _LUNG_KERNEL.search(first.kernel) else bool(_BONE_KERNEL.search(first.kernel))
    slices = len({header.place for header in series})
    return *in_hu, sharp, first.chest, slices, first.original, -first.series_number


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
