"""What the descriptors that take a mask share: weighted votes, and bins with a smooth form."""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from itertools import product

import torch
from torch import Tensor
from torch.nn.functional import pad

from covnet.descriptors.constants import constant
from covnet.descriptors.histogram import histogram
from covnet.descriptors.precision import grey_planes

Bins = Sequence[tuple[Tensor, Tensor | None]]
"""Each pixel's int32 bin or, in a smooth form, its two nearest bins with its share in each."""

TINY = 1e-30


def with_weights(x: Tensor, mask: Tensor | None) -> Tensor:
    """Stack images and their votes' weights as ``(B, 2, H, W)``. The mask gets no gradient."""
    planes = grey_planes(x)
    if mask is None:
        return torch.stack([planes, torch.ones_like(planes)], 1)
    if not isinstance(mask, Tensor) or mask.shape != x.shape:
        shape = tuple(mask.shape) if isinstance(mask, Tensor) else type(mask).__name__
        raise ValueError(f"The mask must have the images' shape {tuple(x.shape)}, got {shape}")
    return torch.stack([planes, mask.detach()[:, 0].to(planes)], 1)


def within_masks(count: Callable[[Tensor], Tensor], stacked: Tensor) -> Tensor:
    """Return ``count(stacked)``. A CPU skips the rows and columns in which nothing has a vote."""
    if stacked.device.type != "cpu" or torch.compiler.is_compiling():
        return count(stacked)

    def span(weights: Tensor) -> slice:
        occupied = weights.nonzero()[:, 0].tolist() or [0]
        return slice(occupied[0], occupied[-1] + 1)

    images = stacked.split(1)
    return torch.cat([count(x[..., span(x[0, 1].sum(1)), span(x[0, 1].sum(0))]) for x in images])


def binned(positions: Tensor, count: int, *, smooth: bool) -> Bins:
    """Put positions into ``count`` bins, of which bin ``k`` reaches from ``k`` to ``k + 1``."""
    if not smooth:
        return [(positions.clamp(0, count - 1).int(), None)]
    centred = (positions - 0.5).clamp(0, count - 1)
    lower = centred.detach().floor().clamp(max=count - 2)
    number, upper_share = lower.int(), centred - lower
    return [(number, 1 - upper_share), (number + 1, upper_share)]


def votes(weights: Tensor, *axes: tuple[Bins, int]) -> Tensor:
    """Sum ``(B, ...)`` weights by the bins of some axes, each given with its length, in float64."""
    lengths = [length for _, length in axes]
    sums = []
    for choice in product(*(bins for bins, _ in axes)):
        index, shared = choice[0][0], weights
        for (number, _), length in zip(choice[1:], lengths[1:], strict=True):
            index = number.add(index, alpha=length)
        for _, share in choice:
            shared = shared if share is None else shared * share
        sums.append(histogram(index, math.prod(lengths), shared.double()))
    return reduce(torch.add, sums).view(-1, *lengths)


def pair_votes(
    bins: Bins, count: int, weights: Tensor, offsets: Sequence[tuple[int, int]]
) -> Tensor:
    """Return the symmetric co-occurrence matrices ``(B, offsets, count, count)`` of pixels.

    Args:
        bins: The bins of ``(B, H, W)`` pixels.
        count: The number of bins.
        weights: ``(B, H, W)``. A pair's vote is the product of its two weights.
        offsets: How far down and across a pixel's partner lies, for each matrix.
    """
    height, width = weights.shape[1:]
    margin = max([abs(step) for offset in offsets for step in offset])

    def partners(planes: Tensor) -> Tensor:
        """Beyond the image's edge, the weight is 0."""
        padded = pad(planes, (margin,) * 4)
        corners = [(margin + down, margin + across) for down, across in offsets]
        return torch.stack([padded[:, y : y + height, x : x + width] for y, x in corners], 1)

    # Each offset gets its own range of bins, so that one histogram holds all matrices.
    matrix = constant(range(len(offsets)), torch.int32, weights.device)[:, None, None]
    first = [(n[:, None], share if share is None else share[:, None]) for n, share in bins]
    second = [(partners(n), share if share is None else partners(share)) for n, share in bins]
    axes = ([(matrix, None)], len(offsets)), (first, count), (second, count)
    counts = votes(weights[:, None] * partners(weights), *axes)
    return counts + counts.mT


def shares(counts: Tensor) -> Tensor:
    """Divide counts by their sum over the last axis. Without any vote, all stay 0."""
    total = counts.sum(-1, keepdim=True)
    return counts / total.where(total > 0, 1)


def entropy(probabilities: Tensor) -> Tensor:
    """Return the entropy over the last axis, in bits."""
    return -(probabilities * probabilities.clamp_min(TINY).log()).sum(-1) / math.log(2)


def ratio(top: Tensor, bottom: Tensor, otherwise: float = 0.0) -> Tensor:
    """Divide, and give ``otherwise`` with a finite gradient where there is nothing to divide by."""
    is_defined = bottom.abs() > TINY
    return (top / bottom.where(is_defined, 1)).where(is_defined, otherwise)


def root(values: Tensor) -> Tensor:
    """Return the square root, with a gradient of 0 at 0."""
    return values.clamp_min(TINY).sqrt().where(values > TINY, 0)
