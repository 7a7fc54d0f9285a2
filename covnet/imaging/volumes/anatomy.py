"""Which way a chest lies in a volume, judged from its lungs, spine, aortic arch and heart.

Below `_letters`, arrays are (long, deep, wide), and a direction is 1 along an axis, -1 against it,
or 0 if the signs are weak or disagree.
"""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from covnet.imaging.options import ORIENTATIONS

Mask = NDArray[np.bool_]

# A threshold between lung and fat, in HU and as a grey level in a lung window.
DARK_HU, DARK_GREY = -400, 0.57

_MAX_SIDE = 160
_MIN_SIDE = 8
_MIN_LUNG_SHARE = 0.08  # of the body
# The minimum strength of each sign. In ten real chests, the weakest was about 1.5 times this.
_MIN_PARTING = 0.6
_MIN_SPINE = 0.15
_MIN_WIDENING = 0.09
_MIN_ARCH = 0.08
# How far to the left the aortic arch, the lower diaphragm and the heart usually are.
_USUAL_LEFT = (0.3, 0.1, 0.3)
_MIN_LEFT_VOTES = 0.7


def possible_orientations(voxels: NDArray[np.float32], dark: float) -> set[str]:
    """The orientations that the anatomy leaves open: one for a clear chest, all 48 for none.

    Args:
        voxels: A volume with its axes in any order and direction.
        dark: A value between those of lung and of fat.
    """
    letters = _letters(voxels, dark)
    return {code for code in ORIENTATIONS if all(code[axis] in letters[axis] for axis in letters)}


def _letters(voxels: NDArray[np.float32], dark: float) -> dict[int, str]:
    """The letters that each axis can have, or nothing if the axes cannot be told apart."""
    small = voxels[tuple(slice(None, None, math.ceil(n / _MAX_SIDE)) for n in voxels.shape)]
    if min(small.shape) < _MIN_SIDE or (long := _long_axis(small > dark, voxels.shape)) is None:
        return {}
    values = np.moveaxis(small, long, 0)
    body = np.stack([_largest(ndimage.binary_fill_holes(plane > dark)) for plane in values])
    gas = body & (values <= dark)
    labels, sizes = _regions(gas)
    lungs = (sizes > 0.2 * sizes.max())[labels]
    if lungs.sum() <= _MIN_LUNG_SHARE * body.sum():
        return {}

    deep, wide = (axis for axis in range(3) if axis != long)
    partings = [_parting(_profile(lungs, axis)) for axis in (1, 2)]
    if max(partings) < max(_MIN_PARTING, 3 * min(partings)):
        return {}
    if partings[0] > partings[1]:
        deep, wide = wide, deep
        values, gas, lungs = values.mT, gas.mT, lungs.mT
    box = tuple(_extent(_profile(lungs, axis)) for axis in range(3))
    values, gas, lungs = values[box], gas[box], lungs[box]
    if min(lungs.shape) < _MIN_SIDE:
        return {}

    back = _towards_back(values, lungs)
    feet = back and _towards_feet(lungs[:, ::back])
    left = feet and _towards_left(lungs[::feet, ::back], gas[::feet, ::back])
    return {
        long: ("SI", "I", "S")[feet],
        deep: ("AP", "P", "A")[back],
        wide: ("RL", "L", "R")[left],
    }


def _long_axis(tissue: Mask, shape: tuple[int, ...]) -> int | None:
    """Find the head-to-feet axis: both of its ends cut through the body, and slices are square."""
    cuts = [min(tissue.take(0, axis).mean(), tissue.take(-1, axis).mean()) for axis in range(3)]
    second, first = np.argsort(cuts)[1:]
    square = len(set(np.delete(shape, first))) == 1 and len(set(shape)) == 2
    return int(first) if cuts[first] > (1.2 if square else 2) * cuts[second] else None


def _parting(profile: NDArray[Any]) -> float:
    """How deeply the lungs' profile dips in its middle: from 0 to 1, where nothing joins them."""
    first, middle, last = np.array_split(profile[_extent(profile)], 3)
    return float(1 - middle.min() / min(first.max(), last.max())) if len(last) else 0


def _towards_back(values: NDArray[np.float32], lungs: Mask) -> int:
    """Find the back: the spine is dense in every slice, and the inner lungs lie nearer to it."""
    midline = values[..., _part(lungs.shape[2], 0.4, 0.6)]
    dense = (midline >= np.quantile(midline, 0.9)).any(2).mean(0)
    spine = _centre(dense**2)
    inner = _centre(_profile(lungs[..., _part(lungs.shape[2], 0.25, 0.75)], 1))
    return int(np.sign(spine)) if abs(spine) >= _MIN_SPINE and spine * inner > 0 else 0


def _towards_feet(lungs: Mask) -> int:
    """Find the feet: the lungs' bases lie further apart than their apices, and not in front."""
    quarter = len(lungs) // 4
    ends = (lungs[:quarter], lungs[-quarter:])
    away = np.abs(np.linspace(-1, 1, lungs.shape[2]))
    first, last = (np.average(away, weights=_profile(end, 2)) for end in ends)
    widening = (last - first) / (last + first)
    direction = int(np.sign(widening))
    backwards = _centre(_profile(ends[direction > 0], 1)) - _centre(_profile(lungs, 1))
    return direction if abs(widening) >= _MIN_WIDENING and backwards > -0.03 else 0


def _towards_left(lungs: Mask, gas: Mask) -> int:
    """Find the left: the aortic arch lies to the left of the trachea.

    The heart and the diaphragm must agree. They cannot decide by themselves, because a collapsed
    lung pulls the heart to its side.
    """
    slices, rows, columns = lungs.shape
    arch = _lean(_rows_through_trachea(gas[_part(slices, 0.08, 0.4)]))
    front = lungs[_part(slices, 0.4, 0.8), _part(rows, 0.125, 0.4)].reshape(-1, columns)
    heart = _lean((row, columns // 2) for row in front)
    flanks = [
        lungs[::-1, _part(rows, 0.33, 0.67)][..., ::step][..., _part(columns, 0.1, 0.3)]
        for step in (1, -1)
    ]
    if not all(flank.any() for flank in flanks):
        return 0
    first, last = (np.median(flank.argmax(0)[flank.any(0)]) / slices for flank in flanks)
    votes = np.clip(np.divide([arch, first - last, heart], _USUAL_LEFT), -1, 1).sum()
    direction = int(np.sign(arch))
    return direction if abs(arch) >= _MIN_ARCH and direction * votes >= _MIN_LEFT_VOTES else 0


def _rows_through_trachea(gas: Mask) -> Iterator[tuple[Mask, int]]:
    """Rows of lung at the depth of the trachea, each with the trachea's column."""
    _, rows, columns = gas.shape
    for plane in gas:
        labels, sizes = _regions(plane)
        lungs = (sizes > 0.02 * plane.size)[labels]
        airways = np.zeros_like(plane)
        middle = _part(rows, 0.17, 0.75), _part(columns, 0.33, 0.67)
        airways[middle] = (plane & ~lungs)[middle]
        if (trachea := _largest(airways)).sum() > 0.001 * plane.size:
            row, column = np.round(ndimage.center_of_mass(trachea)).astype(int)
            yield from ((line, column) for line in lungs[row - rows // 16 : row + rows // 16 + 1])


def _lean(rows: Iterable[tuple[Mask, int]]) -> float:
    """How much further the lung is after a column than before it, from -1 to 1."""
    leans = []
    for row, column in rows:
        before, after = row[column::-1].argmax(), row[column:].argmax()
        if before and after:
            leans.append((after - before) / (after + before))
    return float(np.mean(leans)) if leans else 0


def _regions(mask: Mask) -> tuple[NDArray[np.int32], NDArray[np.intp]]:
    """The labels of the connected regions, and the size of each; 0 for the background."""
    labels, _ = ndimage.label(mask)
    return labels, np.bincount(labels[mask], minlength=1)


def _largest(mask: Mask) -> Mask:
    labels, sizes = _regions(mask)
    return np.asarray(mask & (labels == sizes.argmax()))


def _profile(mask: Mask, axis: int) -> NDArray[np.intp]:
    return np.asarray(mask.sum(tuple({0, 1, 2} - {axis})))


def _extent(profile: NDArray[Any]) -> slice:
    """The stretch that holds all but a hundredth of a profile's sum at each end."""
    start, stop = np.searchsorted(profile.cumsum() / profile.sum(), [0.01, 0.99])
    return slice(start, stop + 1)


def _centre(profile: NDArray[Any]) -> float:
    """A profile's centre of mass, from -0.5 to 0.5."""
    return (
        float(np.linspace(-0.5, 0.5, len(profile)) @ profile / profile.sum())
        if profile.any()
        else 0
    )


def _part(length: int, start: float, stop: float) -> slice:
    return slice(round(start * length), round(stop * length))
