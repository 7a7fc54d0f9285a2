"""The series rule: which series of a study shows the lungs best."""

import re
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from covnet.imaging.dicom.frames import decode
from covnet.imaging.dicom.headers import Header
from covnet.imaging.dicom.reading import series_units_
from covnet.imaging.refusal import UnreadableError

Series = list[Header]

_PROBES = 16
_PROBE_SIDE = 128
_LUNG_HU = (-950, -400)
_LUNG_GREY = (0.2, 0.57)
_ENOUGH_LUNG = 0.7  # of the most that any series shows
# The sharp kernels of GE and in plain words, of Siemens, of Canon and of Philips.
_LUNG_KERNEL = re.compile(r"LUNG|\b[BIHU][A-Z]?[5-9]\d|\bFC[58]\d|^(Y[A-D]|L)$")
_BONE_KERNEL = re.compile(r"BONE|SHARP|EDGE|\bFC3\d|^[DE]$")


def best_series(candidates: Sequence[Series]) -> Series:
    """Choose among the axial CT series of one study. Only a few slices of each are decoded."""
    if len(candidates) == 1:
        return candidates[0]
    volumes = [_lung_volume(series) for series in candidates]
    enough = _ENOUGH_LUNG * max(volume or 0 for volume in volumes)
    # A series that cannot be decoded stays in, so that no lesser one silently stands in for it.
    with_lungs = [
        series
        for series, volume in zip(candidates, volumes, strict=True)
        if volume is None or volume >= enough
    ]
    return max(with_lungs, key=_merit)


def _merit(series: Series) -> tuple[int, ...]:
    first = series[0]
    in_hu = first.encoding.layout["bits_allocated"] > 8, first.unit in ("", "HU")
    sharp = 2 if _LUNG_KERNEL.search(first.kernel) else bool(_BONE_KERNEL.search(first.kernel))
    slices = len({header.place for header in series})
    return *in_hu, sharp, first.chest, slices, first.original, -first.series_number


def _lung_volume(series: Series) -> float | None:
    """An estimate in mm³, or None if no slice can be decoded."""
    first = series[0]
    alike = {header.place: header for header in series if header.shape == first.shape}
    slices = sorted(alike.values(), key=lambda header: header.plane.depth)
    count = min(len(slices), _PROBES)
    probes, planes = [], []
    for index in range(count):
        header = slices[(2 * index + 1) * len(slices) // (2 * count)]
        try:
            planes.append(decode(header))
            probes.append(header)
        except UnreadableError:
            continue
    if not probes:
        return None
    values = np.stack(planes)
    try:
        units = series_units_(values, probes, first.path)
    except UnreadableError:
        return 0
    area = _lung_share(values, *(_LUNG_HU if units.hu else _LUNG_GREY)) * values[0].size
    span = slices[-1].plane.depth - slices[0].plane.depth
    length = span * len(slices) / (len(slices) - 1) if span else first.thickness or 1
    return float(area * first.plane.area * length)


def _lung_share(values: NDArray[np.float32], low: float, high: float) -> float:
    """The share of pixels that are as dense as lung, with tissue in front, behind and beside."""
    # Means of blocks are alike for a sharp, noisy kernel and a soft one.
    size = max(min(values.shape[1:]) // _PROBE_SIDE, 1)
    rows, columns = (length // size for length in values.shape[1:])
    blocks = values[:, : rows * size, : columns * size].reshape(-1, rows, size, columns, size)
    small = blocks.mean((2, 4))
    tissue = small > high
    sides = sum(
        np.flip(np.logical_or.accumulate(np.flip(tissue, axis), axis), axis).astype(int)
        + np.logical_or.accumulate(tissue, axis)
        for axis in (1, 2)
    )
    # Three sides are enough, since a small field of view cuts through the lungs.
    return float(np.mean((small > low) & ~tissue & (sides >= 3)))
