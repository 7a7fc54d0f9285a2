"""Histograms of a region's texture at several scales."""

from collections.abc import Iterator
from functools import partial
from itertools import combinations_with_replacement

import torch
from torch import Tensor
from torch.nn.functional import pad

from covnet.descriptors.checks import check_counts, check_images
from covnet.descriptors.chunks import in_chunks
from covnet.descriptors.constants import constant
from covnet.descriptors.lbp import invariant_codes
from covnet.descriptors.regions import Bins, binned, pair_votes, shares, votes, with_weights
from covnet.descriptors.surrogate import with_surrogate

# The edges of the relative levels, in interquartile ranges from the region's median.
_EDGES = (-1.5, -0.9, -0.4, 0.0, 0.5, 1.2, 3.0)
_LEVELS, _CODES, _GREYS = len(_EDGES) + 1, 10, 16
_PAIRS = tuple(combinations_with_replacement(range(_LEVELS), 2))
_STEPS = 256
_SOFTNESS = 0.15
_FLOOR = 1e-6  # under a share, so that its root has a gradient


def texture(
    x: Tensor, size: int = 224, scales: int = 3, *, mask: Tensor | None = None, smooth: bool = False
) -> Tensor:
    """Describe the texture of a region, whatever its place and size in the image."""
    _check_options(size, scales)
    check_images(x, "texture")
    hard, soft = (partial(_shares, size=size, scales=scales, smooth=s) for s in (False, True))
    stacked = with_weights(x, mask)
    found = soft(stacked) if smooth else with_surrogate(partial(in_chunks, hard), soft, stacked)
    return ((found + _FLOOR).sqrt() - _FLOOR**0.5).to(stacked.dtype)


def _check_options(size: int, scales: int) -> None:
    check_counts(size=size, scales=scales)
    if size % 2 ** (scales - 1) or size < 2 ** (scales + 1):
        raise ValueError(
            f"size must be a multiple of {2 ** (scales - 1)}, and {2 ** (scales + 1)} or more"
        )


def _shares(stacked: Tensor, size: int, scales: int, smooth: bool) -> Tensor:
    layers = _close_up(stacked, size)
    layers = torch.cat([layers, (layers[:, 1:] > 0).to(layers)], 1)
    parts: list[Tensor] = []
    for scale in range(scales):
        if scale:
            layers = layers[:, :, ::2] + layers[:, :, 1::2]
            layers = (layers[..., ::2] + layers[..., 1::2]) / 4
        planes, weights, inside = layers.unbind(1)
        parts += map(shares, _histograms(planes, (weights * _eroded(inside)).detach(), smooth))
    return torch.cat(parts, 1)


def _close_up(stacked: Tensor, size: int) -> Tensor:
    """Resample the box around each mask bilinearly to a square."""
    is_inside = stacked[:, 1].detach()
    for axis, occupied in ((2, is_inside.amax(2) > 0), (3, is_inside.amax(1) > 0)):
        length = occupied.size(1)
        places = torch.arange(length, device=stacked.device, dtype=torch.float64)
        start = places.where(occupied, length - 1).amin(1, keepdim=True)
        span = places.where(occupied, 0).amax(1, keepdim=True) + 1 - start
        steps = (torch.arange(size, device=stacked.device, dtype=torch.float64) + 0.5) / size
        centres = (start + steps * span - 0.5).clamp(0, length - 1)
        shape = [-1, 1, size, 1] if axis == 2 else [-1, 1, 1, size]
        target = [size if at == axis else own for at, own in enumerate(stacked.shape)]
        near, far = (
            stacked.gather(axis, ends.long().view(shape).expand(target))
            for ends in (centres.floor(), centres.ceil())
        )
        stacked = near + (far - near) * (centres - centres.floor()).to(stacked.dtype).view(shape)
    return stacked


def _eroded(inside: Tensor) -> Tensor:
    padded = pad(inside, (1, 1, 1, 1))
    rows = padded[:, :-2].minimum(padded[:, 1:-1]).minimum(padded[:, 2:])
    return rows[..., :-2].minimum(rows[..., 1:-1]).minimum(rows[..., 2:])


def _histograms(planes: Tensor, weights: Tensor, smooth: bool) -> Iterator[Tensor]:
    codes: Bins = [(invariant_codes(planes.detach()), None)]
    levels = _relative_levels(planes, weights, smooth)
    joint = votes(weights, (codes, _CODES), (levels, _LEVELS))
    yield joint.sum(2)
    greys = binned((planes + _FLOOR).sqrt() * _GREYS, _GREYS, smooth=smooth)
    yield votes(weights, (greys, _GREYS))
    yield joint.flatten(1)
    pairs = pair_votes(levels, _LEVELS, weights, 0, 1) + pair_votes(levels, _LEVELS, weights, 1, 0)
    upper = constant([a * _LEVELS + b for a, b in _PAIRS], torch.int64, planes.device)
    yield pairs.flatten(1).index_select(1, upper)


def _relative_levels(planes: Tensor, weights: Tensor, smooth: bool) -> Bins:
    """Bin each pixel's distance from the region's median, in interquartile ranges."""
    own = shares(votes(weights, (binned(planes * _STEPS, _STEPS, smooth=smooth), _STEPS)))
    below = own.cumsum(1) - own
    # Each step counts with its part that lies under the quantile.
    low, middle, high = (
        ((share - below) / own.clamp_min(1e-12)).clamp(0, 1).sum(1)[:, None, None] / _STEPS
        for share in (0.25, 0.5, 0.75)
    )
    relative = (planes - middle.to(planes)) / (high - low).clamp_min(1 / _STEPS).to(planes)
    if smooth:
        places = sum(((relative - edge) / _SOFTNESS).sigmoid() for edge in _EDGES)
        return binned(places + 0.5, _LEVELS, smooth=True)
    places, passed = torch.zeros_like(planes), torch.empty_like(planes)
    for edge in _EDGES:
        places += torch.ge(relative, edge, out=passed)
    return [(places.int(), None)]
