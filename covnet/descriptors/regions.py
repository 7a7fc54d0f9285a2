"""What the descriptors that take a mask share: weighted votes, and bins with a smooth form."""

import math
from collections.abc import Callable, Sequence
from itertools import product

import torch
from torch import Tensor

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

    def span(votes: Tensor) -> slice:
        places = votes.nonzero()[:, 0].tolist() or [0]
        return slice(max(places[0] - 1, 0), places[-1] + 2)

    each = stacked.split(1)
    return torch.cat([count(x[..., span(x[0, 1].sum(1)), span(x[0, 1].sum(0))]) for x in each])


def binned(places: Tensor, count: int, *, smooth: bool) -> Bins:
    """Put places into ``count`` bins, of which bin ``k`` reaches from ``k`` to ``k + 1``."""
    if not smooth:
        return [(places.clamp(0, count - 1).int(), None)]
    centred = (places - 0.5).clamp(0, count - 1)
    lower = centred.detach().floor().clamp(max=count - 2)
    return [(lower.int(), 1 + lower - centred), (lower.int() + 1, centred - lower)]


def votes(weights: Tensor, *axes: tuple[Bins, int]) -> Tensor:
    """Sum ``(B, ...)`` weights by the bins of some axes, each given with its length, in float64."""
    sums = []
    for choice in product(*(bins for bins, _ in axes)):
        index, own, length = torch.zeros_like(choice[0][0]), weights, 1
        for (number, share), (_, count) in zip(choice[::-1], axes[::-1], strict=True):
            index, length = index.add_(number, alpha=length), length * count
            own = own if share is None else own * share
        sums.append(histogram(index, length, own.double()))
    return torch.stack(sums).sum(0).view(-1, *(count for _, count in axes))


def pair_votes(bins: Bins, count: int, weights: Tensor, down: int, across: int) -> Tensor:
    """Return the symmetric ``(B, count, count)`` co-occurrence of pixels at one offset."""
    height, width = weights.shape[1:]

    def cut(planes: Tensor, sign: int) -> Tensor:
        top, left = max(sign * down, 0), max(sign * across, 0)
        return planes[:, top : top + height - abs(down), left : left + width - abs(across)]

    ends = (
        [(cut(number, sign), None if share is None else cut(share, sign)) for number, share in bins]
        for sign in (-1, 1)
    )
    counts = votes(cut(weights, -1) * cut(weights, 1), *((end, count) for end in ends))
    return counts + counts.transpose(1, 2)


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
