"""Histograms of oriented gradients (Dalal and Triggs 2005)."""

import math
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from covnet.descriptors.checks import as_pair, check_counts, check_images
from covnet.descriptors.chunks import in_chunks
from covnet.descriptors.constants import constant, made_once
from covnet.descriptors.histogram import histogram
from covnet.descriptors.precision import grey_planes
from covnet.descriptors.surrogate import with_surrogate

# scikit-image's constants for L2-Hys.
_NORM_EPSILON = 1e-5
_CLIP = 0.2
# In the smooth form, no magnitude is below a quarter of a grey level. Otherwise normalising a flat
# block would amplify gradients by up to 1e10.
_FAINT = 1e-3
# Slopes at exactly 45°, 90° or 135° can lie on a bin's edge. Turning them by this angle puts them
# in the bin above, as scikit-image does.
_TILT = 1e-12


def hog(
    x: Tensor,
    orientations: int = 9,
    pixels_per_cell: int | Sequence[int] = (14, 14),
    cells_per_block: int | Sequence[int] = (2, 2),
    *,
    smooth: bool = False,
) -> Tensor:
    """Compute HOG, as ``skimage.feature.hog`` does with its L2-Hys normalisation.

    The gradient is that of the smooth form, where a pixel shares its vote among nearby bins.

    Args:
        x: Images ``(B, 1, H, W)`` in [0, 1].
        orientations: Bins over 180°.
        pixels_per_cell: A cell's rows and columns. Pixels past the last whole cell do not vote.
        cells_per_block: A block's rows and columns.
        smooth: Return the smooth form's values too.

    Returns:
        ``(B, D)``, ordered by block row, block column, cell row, cell column and orientation.

    Example:
        >>> hog(torch.rand(2, 1, 224, 224)).shape
        torch.Size([2, 8100])
    """
    cell, block = _read_options(orientations, pixels_per_cell, cells_per_block)
    check_images(x, "HOG", (cell[0] * block[0], cell[1] * block[1]))

    def exact_form(planes: Tensor) -> Tensor:
        return _normalise_blocks(_hard_cells(planes, orientations, cell), block)

    def smooth_form(planes: Tensor) -> Tensor:
        return _normalise_blocks(_soft_cells(planes, orientations, cell), block)

    planes = grey_planes(x)
    pullback = partial(_pullback, orientations=orientations, cell=cell, block=block)
    return (
        smooth_form(planes) if smooth else with_surrogate(exact_form, smooth_form, planes, pullback)
    )


class HOG(nn.Module):
    """Map ``(B, 1, H, W)`` to ``(B, D)`` with :func:`hog`.

    Example:
        >>> HOG(pixels_per_cell=(4, 4))(torch.rand(2, 1, 64, 64)).shape
        torch.Size([2, 8100])
    """

    def __init__(
        self,
        orientations: int = 9,
        pixels_per_cell: int | Sequence[int] = (14, 14),
        cells_per_block: int | Sequence[int] = (2, 2),
    ) -> None:
        super().__init__()
        self.orientations = orientations
        self.pixels_per_cell, self.cells_per_block = _read_options(
            orientations, pixels_per_cell, cells_per_block
        )

    def forward(self, x: Tensor) -> Tensor:
        """Describe each image."""
        return hog(x, self.orientations, self.pixels_per_cell, self.cells_per_block)


def _read_options(
    orientations: int, cell: int | Sequence[int], block: int | Sequence[int]
) -> tuple[tuple[int, int], tuple[int, int]]:
    check_counts(orientations=orientations)
    return as_pair(cell, "pixels_per_cell"), as_pair(block, "cells_per_block")


def _slopes(planes: Tensor, cell: tuple[int, int]) -> tuple[Tensor, Tensor]:
    """Return central differences down and across, zero at the edge, over whole cells."""
    height, width = planes.shape[1:]
    if torch.is_grad_enabled() or torch.compiler.is_compiling():
        down = pad(planes[:, 2:] - planes[:, :-2], (0, 0, 1, 1))
        across = pad(planes[:, :, 2:] - planes[:, :, :-2], (1, 1))
    else:
        down, across = torch.empty_like(planes), torch.empty_like(planes)
        for image, slope in ((planes, down), (planes.mT, across.mT)):
            torch.sub(image[:, 2:], image[:, :-2], out=slope[:, 1:-1])
            slope[:, :: max(image.shape[1] - 1, 1)] = 0
    rows, columns = height - height % cell[0], width - width % cell[1]
    return down[:, :rows, :columns], across[:, :rows, :columns]


def _hard_cells(planes: Tensor, orientations: int, cell: tuple[int, int]) -> Tensor:
    """Return ``(B, rows, columns, orientations)``, each pixel voting for one bin.

    Comparing tangents is several times quicker than taking arctangents. The bins' edges mirror
    about 90°, so slots are counted from 0° up for a positive tangent and from 180° down for a
    negative one, which halves the comparisons.
    """
    rows, columns = planes.shape[1] // cell[0], planes.shape[2] // cell[1]
    half = (orientations + 1) // 2
    edges = [math.tan(math.pi * edge / orientations) for edge in range(1, half)]
    first_slot = made_once(_first_slots, rows, columns, cell, 2 * half, device=planes.device)

    def vote(chunk: Tensor) -> Tensor:
        down, across = _slopes(chunk, cell)
        magnitude = (down * down).addcmul_(across, across).sqrt_()
        # In float32, a few tangents of real slices would fall on the wrong side of a bin's edge.
        down, across = down.double(), across.double()
        if orientations % 2 == 0:
            across.sub_(down, alpha=_TILT)
        tangent, passed = down.div_(across), across
        slot = torch.lt(tangent, 0, out=torch.empty_like(tangent))
        tangent.abs_()
        for edge in edges:
            slot.add_(torch.ge(tangent, edge, out=passed), alpha=2)
        return histogram(slot.add_(first_slot), rows * columns * 2 * half, magnitude)

    acute, obtuse = in_chunks(vote, planes).view(-1, rows, columns, half, 2).unbind(4)
    # With an odd number of bins, the two halves overlap in the one that holds 90°.
    rest = orientations - half
    return (pad(acute, (0, rest)) + pad(obtuse.flip(3), (rest, 0))) / (cell[0] * cell[1])


def _first_slots(
    rows: int, columns: int, cell: tuple[int, int], slots: int, device: torch.device
) -> Tensor:
    """Return, for each pixel, where its cell's slots begin in the histogram of the whole image."""
    first = torch.arange(0, rows * columns * slots, slots, dtype=torch.float64, device=device)
    first = first.view(rows, 1, columns, 1).expand(-1, cell[0], -1, cell[1])
    return first.reshape(rows * cell[0], columns * cell[1])


def _soft_cells(planes: Tensor, orientations: int, cell: tuple[int, int]) -> Tensor:
    """Return ``(B, rows, columns, orientations)``, votes spread by a von Mises kernel."""
    down, across = _slopes(planes, cell)
    energy = down * down + across * across + _FAINT**2
    # These are the cosine and sine of twice the angle. They are equal for opposite slopes, and
    # they need no arctangent.
    cosine, sine = (across * across - down * down) / energy, 2 * across * down / energy
    bins = torch.arange(orientations, dtype=planes.dtype, device=planes.device)
    centres = ((bins + 0.5) * (2 * math.pi / orientations))[:, None, None]
    # This concentration gives the kernel a standard deviation of half a bin.
    kappa = (orientations / math.pi) ** 2
    closeness = torch.addcmul(
        cosine[:, None] * (kappa * centres.cos()), sine[:, None], kappa * centres.sin()
    )
    votes = closeness.softmax(1) * energy.sqrt()[:, None]
    strips = torch.unflatten(votes, 2, (-1, cell[0])).sum(3)
    cells = torch.unflatten(strips, 3, (-1, cell[1])).sum(4)
    return cells.permute(0, 2, 3, 1) / (cell[0] * cell[1])


def _pullback(
    planes: Tensor,
    upstream: Tensor,
    orientations: int,
    cell: tuple[int, int],
    block: tuple[int, int],
) -> Tensor:
    """Return the gradient of the smooth form, in a few passes over one map per bin.

    A name that starts with ``d_`` holds the gradient of the loss with respect to that quantity.
    """
    down, across = _slopes(planes, cell)
    count, height, width = down.shape
    strips = (count, height // cell[0], cell[0], width)
    # All maps share one block of memory. The allocator would return separate ones to the system
    # after each chunk, and getting them back is slow.
    work = planes.new_empty(orientations + 8, count, height, width)
    votes, d_direction = work[:orientations], work[-2:]
    inverse, cosine, sine, total, magnitude, lead, d_cosine, d_sine = work[orientations:]

    torch.mul(across, across, out=cosine)
    torch.addcmul(cosine, down, down, out=inverse).add_(_FAINT**2).reciprocal_()
    cosine.addcmul_(down, down, value=-1).mul_(inverse)
    torch.mul(across, down, out=sine).mul_(inverse).mul_(2)
    kappa = (orientations / math.pi) ** 2
    angles = [(k + 0.5) * 2 * math.pi / orientations for k in range(orientations)]
    directions = [(math.cos(angle), math.sin(angle)) for angle in angles]
    centres = constant(directions, planes.dtype, planes.device)[..., None, None, None]
    # The softmax is in base 2, because exp2 is faster than exp. Its exponents are shifted by
    # their largest possible value, so that none overflows.
    scale = kappa / math.log(2)
    shift = torch.mul(inverse, scale * _FAINT**2, out=magnitude).sub_(scale)
    torch.addcmul(shift, cosine, centres[:, 0], value=scale, out=votes)
    torch.sum(votes.addcmul_(sine, centres[:, 1], value=scale).exp2_(), 0, out=total)
    votes.mul_(torch.div(torch.rsqrt(inverse, out=magnitude), total, out=total))

    area = cell[0] * cell[1]
    cells = votes.view(-1, *strips).sum(3).unflatten(3, (-1, cell[1])).sum(4) / area
    with torch.enable_grad():
        blocks = _normalise_blocks(cells.requires_grad_().permute(1, 2, 3, 0), block)
    d_cells = torch.autograd.grad(blocks, cells, upstream)[0] / area
    d_votes = d_cells[..., None, :, None].expand(-1, -1, -1, 1, -1, cell[1]).flatten(4)

    # The mean gradient of a pixel's votes belongs to its magnitude. What a vote's gradient has
    # more than that mean belongs to the angle, through the softmax.
    radial = total.zero_()
    for vote, d_vote in zip(votes, d_votes, strict=True):
        radial.view(strips).addcmul_(vote.view(strips), d_vote)
    mean = torch.div(radial, magnitude, out=magnitude).view(strips)
    d_direction.zero_()
    for vote, d_vote, (centre_cosine, centre_sine) in zip(votes, d_votes, directions, strict=True):
        torch.sub(d_vote, mean, out=lead.view(strips))
        d_cosine.addcmul_(lead, vote, value=2 * kappa * centre_cosine)
        d_sine.addcmul_(lead, vote, value=2 * kappa * centre_sine)
    radial.addcmul_(d_cosine, cosine, value=-1).addcmul_(d_sine, sine, value=-1)
    d_across = torch.add(radial, d_cosine, out=cosine).mul_(across).addcmul_(d_sine, down)
    d_down = radial.sub_(d_cosine).mul_(down).addcmul_(d_sine, across)
    return _spread_slopes(d_down.mul_(inverse), d_across.mul_(inverse), planes)


def _spread_slopes(d_down: Tensor, d_across: Tensor, planes: Tensor) -> Tensor:
    """Return the gradient of the images, given those of their `_slopes`."""
    gradient = torch.zeros_like(planes)
    for target, source in ((gradient, d_down), (gradient.mT, d_across.mT)):
        inner = source[:, 1 : target.shape[1] - 1]
        rows, columns = inner.shape[1:]
        target[:, 2 : rows + 2, :columns].add_(inner)
        target[:, :rows, :columns].sub_(inner)
    return gradient


def _normalise_blocks(cells: Tensor, block: tuple[int, int]) -> Tensor:
    """Gather cells into overlapping blocks, apply L2-Hys and flatten to ``(B, D)``."""
    rows, columns = cells.shape[1] - block[0] + 1, cells.shape[2] - block[1] + 1
    members = [
        cells[:, i : i + rows, j : j + columns] for i in range(block[0]) for j in range(block[1])
    ]
    return _unit(_unit(torch.cat(members, dim=-1)).clamp_max(_CLIP)).flatten(1)


def _unit(blocks: Tensor) -> Tensor:
    return blocks * ((blocks * blocks).sum(-1, keepdim=True) + _NORM_EPSILON**2).rsqrt()
