"""SURF's detector: blobs as peaks of a Hessian determinant made of box filters."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from covnet.descriptors.constants import constant

# The first octave's largest filter, and a pixel on each side to compare a peak with.
SMALLEST_SIDE = 29
_LAYERS = 4
# Bay's weight for the mixed derivative, and the Gaussian scale per pixel of a filter's lobe.
_MIXED_WEIGHT = 0.9
_SCALE_PER_LOBE = 0.4


def integrate(planes: Tensor) -> Tensor:
    """Return float64 ``(B, H + 1, W + 1)``: the sum of the pixels above and left of each corner."""
    return pad(planes.double(), (1, 0, 1, 0)).cumsum(2).cumsum(1)


def strongest_blobs(integral: Tensor, points: int, octaves: int, threshold: float) -> Tensor:
    """Return ``(B, points, 3)`` as x, y and scale, strongest first and padded with zeros."""
    peaks = [
        _octave_peaks(integral, octave, threshold)
        for octave in range(octaves)
        if min(len(axis) for axis in _grid(integral, octave)) >= 3
    ]
    images, strengths, blobs = (torch.cat(column) for column in zip(*peaks, strict=True))
    order = strengths.argsort(descending=True, stable=True)
    images, by_image = images[order].sort(stable=True)
    rank = torch.arange(len(images), device=integral.device)
    rank = rank - torch.searchsorted(images, images)
    kept = rank < points
    table = integral.new_zeros(len(integral), points, 3)
    return table.index_put((images[kept], rank[kept]), blobs[order[by_image][kept]])


def _lobe(octave: int, layer: int) -> int:
    """Return a third of a filter's side: sides run 9, 15, 21, 27, then 15, 27, 39, 51..."""
    return (2 << octave) * (layer + 1) + 1


def _grid(integral: Tensor, octave: int) -> tuple[range, range]:
    """Return the rows and columns that an octave samples: centred, and where its filters fit."""
    step, margin = 1 << octave, 3 * _lobe(octave, _LAYERS - 1) // 2
    rows, columns = (
        range(margin + (corners - 2 - 2 * margin) % step // 2, corners - 1 - margin, step)
        for corners in integral.shape[1:]
    )
    return rows, columns


def _determinant(integral: Tensor, lobe: int, rows: range, columns: range) -> Tensor:
    """Return the Hessian's determinant at the given pixels, ``(B, rows, columns)``."""

    def corners(sums: Tensor, dim: int, offset: int) -> Tensor:
        axis = rows if dim == 1 else columns
        window = slice(axis.start + offset, axis[-1] + offset + 1, axis.step)
        return sums[:, window] if dim == 1 else sums[:, :, window]

    def box(sums: Tensor, dim: int, reach: int) -> Tensor:
        return corners(sums, dim, reach + 1) - corners(sums, dim, -reach)

    def second(sums: Tensor, dim: int) -> Tensor:
        return box(sums, dim, 3 * lobe // 2).sub_(box(sums, dim, lobe // 2), alpha=3)

    def first(sums: Tensor, dim: int) -> Tensor:
        outer = corners(sums, dim, lobe + 1) + corners(sums, dim, -lobe)
        return outer.sub_(corners(sums, dim, 1)).sub_(corners(sums, dim, 0))

    xx = second(box(integral, 1, lobe - 1), 2)
    yy = box(second(integral, 1), 2, lobe - 1)
    xy = first(first(integral, 1), 2)
    return (xx * yy).addcmul(xy, xy, value=-(_MIXED_WEIGHT**2)).mul_((3.0 * lobe) ** -4)


def _octave_peaks(integral: Tensor, octave: int, threshold: float) -> tuple[Tensor, Tensor, Tensor]:
    """Return each peak's image ``(N,)``, strength ``(N,)`` and x, y and scale ``(N, 3)``."""
    rows, columns = _grid(integral, octave)
    layers = [_determinant(integral, _lobe(octave, n), rows, columns) for n in range(_LAYERS)]
    response = torch.stack(layers, dim=1)

    highest = response.detach()
    for dim in (1, 2, 3):
        length = highest.shape[dim] - 2
        before, at, after = (highest.narrow(dim, start, length) for start in range(3))
        highest = torch.maximum(before, at).clamp_min_(after)
    is_peak = response[:, 1:-1, 1:-1, 1:-1] >= highest.clamp_min_(threshold)
    images, layer, row, column = is_peak.nonzero().unbind(1)

    # The 3 x 3 x 3 values around each peak. The peak itself is number 13.
    near = torch.arange(3, device=integral.device)
    cubes = response[
        images[:, None, None, None],
        layer[:, None, None, None] + near[:, None, None],
        row[:, None, None, None] + near[:, None],
        column[:, None, None, None] + near,
    ].flatten(1)
    # Of equal neighbours only the first is kept. That also makes every parabola below curved.
    single = cubes.argmax(1) == 13
    cubes = cubes[single]
    peak, before, after = cubes[:, 13:14], cubes[:, [12, 10, 4]], cubes[:, [14, 16, 22]]
    offset = (after - before) / (2 * ((peak - before) + (peak - after)))
    strength = peak[:, 0] + ((after - before) * offset).sum(1) / 4

    place = torch.stack([column, row, layer], dim=1)[single] + 1 + offset
    origin = constant(
        [columns.start, rows.start, _SCALE_PER_LOBE * _lobe(octave, 0)], place.dtype, place.device
    )
    spacing = constant(
        [columns.step, rows.step, _SCALE_PER_LOBE * (2 << octave)], place.dtype, place.device
    )
    return images[single], strength, origin + spacing * place
