"""Histograms of a region's texture at several scales.

Local binary patterns are counted jointly with the grey level, after Sørensen et al. (2010).
"""

import math
from collections.abc import Iterator
from functools import partial
from itertools import combinations_with_replacement, product
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from covnet.descriptors.checks import check_counts, check_images
from covnet.descriptors.chunks import in_chunks
from covnet.descriptors.constants import constant
from covnet.descriptors.lbp import invariant_codes
from covnet.descriptors.regions import Bins, binned, pair_votes, shares, votes, with_weights
from covnet.descriptors.surrogate import with_surrogate

# The edges of the relative levels, in interquartile ranges from the region's median.
_EDGES = (-1.5, -0.9, -0.4, 0.0, 0.5, 1.2, 3.0)
_LEVELS, _CODES, _GREYS, _CONTRASTS = len(_EDGES) + 1, 10, 16, 8
_PAIRS = tuple(combinations_with_replacement(range(_LEVELS), 2))
_DISTANCES = (1, 3)
_STEPS = _GREYS**2
_SOFTNESS = 0.15
_LEAST_RANGE = 2e-3  # half a grey level
_BINS_PER_E = 2.2  # of contrast
_EMPTY = 1e-4  # the share of a step under which rounding could move a quantile across it
_FLOOR = 1e-6  # under a share, so that its root has a gradient


def texture(
    x: Tensor, size: int = 224, scales: int = 3, *, mask: Tensor | None = None, smooth: bool = False
) -> Tensor:
    """Describe the texture of a region, whatever its place and size in the image.

    The box around the region is resampled to a square, which is then halved for each further
    scale. Each scale gives histograms of patterns, grey levels, pairs of levels and local contrast.
    The gradient is that of the smooth form, where a pixel shares its vote between two levels.

    Args:
        x: Images ``(B, 1, H, W)`` in [0, 1].
        size: The side of the square at the finest scale.
        scales: The number of scales.
        mask: ``(B, 1, H, W)`` in [0, 1]. The region is where it is above 0, and it weights each
            pixel's vote.
        smooth: Return the smooth form's values too.

    Returns:
        ``(B, 286 * scales)`` square roots of shares, in the order of ``Texture.names``. For an
        empty mask, all are 0.

    Example:
        >>> texture(torch.rand(2, 1, 100, 120), mask=torch.ones(2, 1, 100, 120)).shape
        torch.Size([2, 858])
    """
    _check_options(size, scales)
    check_images(x, "texture")
    hard, soft = (partial(_shares, size=size, scales=scales, smooth=s) for s in (False, True))
    stacked = with_weights(x, mask)
    found = soft(stacked) if smooth else with_surrogate(partial(in_chunks, hard), soft, stacked)
    return ((found + _FLOOR).sqrt() - math.sqrt(_FLOOR)).to(stacked.dtype)


class Texture(nn.Module):
    """Map ``(B, 1, H, W)``, and any mask, to ``(B, 286 * scales)`` with :func:`texture`.

    Example:
        >>> Texture().names[:2]
        ['224_lbp0', '224_lbp1']
    """

    branch_defaults: ClassVar = {"region": "lungs", "mask": "unet"}

    def __init__(self, size: int = 224, scales: int = 3) -> None:
        super().__init__()
        _check_options(size, scales)
        self.size, self.scales = size, scales
        self.names = [f"{size >> scale}_{name}" for scale in range(scales) for name in _names()]

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """Describe each image."""
        return texture(x, self.size, self.scales, mask=mask)


def _check_options(size: int, scales: int) -> None:
    check_counts(size=size, scales=scales)
    if size % (factor := 2 ** (scales - 1)) or size < 8 * factor:
        raise ValueError(f"size must be a multiple of {factor}, and {8 * factor} or more")


def _names() -> Iterator[str]:
    """Name one scale's values, in the order of `_histograms`."""
    codes, levels = [f"lbp{n}" for n in range(_CODES)], [f"level{n}" for n in range(_LEVELS)]
    yield from codes
    yield from map("_".join, product(codes, levels))
    yield from map("_".join, product(("rim", "core"), codes))
    yield from map("_".join, product(("rim", "core", "border"), levels))
    yield from (f"grey{n}" for n in range(_GREYS))
    yield from (f"distance{d}_level{a}_level{b}" for d in _DISTANCES for a, b in _PAIRS)
    yield from (f"contrast{n}_{level}" for n in range(_CONTRASTS) for level in levels)


def _shares(stacked: Tensor, size: int, scales: int, smooth: bool) -> Tensor:
    planes, weights = stacked.unbind(1)
    layers = torch.stack([planes, weights.detach(), (weights > 0).to(planes)], 1)
    pyramid = [_close_up(layers, size)]
    for _ in range(scales - 1):
        rows = pyramid[-1][:, :, ::2] + pyramid[-1][:, :, 1::2]
        pyramid.append((rows[..., ::2] + rows[..., 1::2]) / 4)
    # The rim is two pixels of the coarsest scale deep.
    core = (_eroded(_eroded(pyramid[-1][:, 2].detach())) > 0.75).int()
    parts: list[Tensor] = []
    for layers in reversed(pyramid):
        planes, weights, inside = layers.unbind(1)
        found = _histograms(planes, weights.detach(), inside.detach(), core, smooth)
        parts = [*(shares(counts.flatten(1)) for counts in found), *parts]
        if layers is not pyramid[0]:
            core = core[:, :, None, :, None].expand(-1, -1, 2, -1, 2).flatten(3).flatten(1, 2)
    return torch.cat(parts, 1)


def _close_up(layers: Tensor, size: int) -> Tensor:
    """Resample, bilinearly and to a square, the box around what the last layer marks."""
    count, depth = layers.shape[:2]
    steps = (torch.arange(size, device=layers.device, dtype=torch.float64) + 0.5) / size
    marked = layers[:, -1].detach()
    for axis, occupied in ((2, marked.amax(2) > 0), (3, marked.amax(1) > 0)):
        last = occupied.size(1) - 1
        places = torch.arange(last + 1, device=layers.device, dtype=torch.float64)
        start = places.where(occupied, last).amin(1, keepdim=True)
        span = places.where(occupied, 0).amax(1, keepdim=True) + 1 - start
        centres = (start + steps * span - 0.5).clamp(0, last)
        centres = centres[:, None, :, None] if axis == 2 else centres[:, None, None, :]
        shape = (count, depth, size, layers.size(3) if axis == 2 else size)
        near, far = (
            layers.gather(axis, ends.long().expand(shape))
            for ends in (centres.floor(), centres.ceil())
        )
        layers = near + (far - near) * (centres - centres.floor()).to(layers.dtype)
    return layers


def _least(padded: Tensor) -> Tensor:
    """Return the minimum of each 3 × 3 block."""
    rows = padded[:, :-2].minimum(padded[:, 1:-1]).minimum(padded[:, 2:])
    return rows[..., :-2].minimum(rows[..., 1:-1]).minimum(rows[..., 2:])


def _eroded(inside: Tensor) -> Tensor:
    return _least(pad(inside, (1, 1, 1, 1)))


def _histograms(
    planes: Tensor, weights: Tensor, inside: Tensor, core: Tensor, smooth: bool
) -> Iterator[Tensor]:
    # Only a pixel whose neighbours are in the region too has a pattern and a contrast.
    interior = _eroded(inside)
    own = (weights * interior).double()
    greys = votes(own, (binned(planes * _STEPS, _STEPS, smooth=smooth), _STEPS))
    levels = _relative_levels(planes, shares(greys), smooth), _LEVELS
    codes = [(invariant_codes(planes.detach()), None)], _CODES
    joint = votes(own, ([(core, None)], 2), codes, levels)
    yield from (joint.sum((1, 3)), joint.sum(1), *joint.sum(3).unbind(1), *joint.sum(2).unbind(1))
    yield votes(weights * (1 - interior) * (inside > 0.9), levels)
    # These bins are equal in the square root of the grey level, and so finer for dark lung.
    ends = constant([n**2 - 1 for n in range(1, _GREYS + 1)], torch.int64, planes.device)
    up_to = greys.cumsum(1).index_select(1, ends)
    yield (up_to - pad(up_to[:, :-1], (1, 0))).clamp_min(0)
    upper = constant([a * _LEVELS + b for a, b in _PAIRS], torch.int64, planes.device)
    for distance in _DISTANCES:
        pairs = pair_votes(*levels, own, 0, distance) + pair_votes(*levels, own, distance, 0)
        yield pairs.flatten(1).index_select(1, upper)
    yield votes(own, (_relative_contrast(planes.detach(), own), _CONTRASTS), levels)


def _relative_levels(planes: Tensor, greys: Tensor, smooth: bool) -> Bins:
    """Bin each pixel's distance from the region's median, given the shares of its grey levels."""
    below = greys.cumsum(1) - greys
    # Each step counts with its part that lies under the quantile.
    low, middle, high = (
        ((share - below) / greys.clamp_min(_EMPTY)).clamp(0, 1).sum(1)[:, None, None] / _STEPS
        for share in (0.25, 0.5, 0.75)
    )
    relative = (planes - middle.to(planes)) / (high - low).clamp_min(1 / _STEPS).to(planes)
    if smooth:
        passed = torch.stack([((relative - edge) / _SOFTNESS).sigmoid() for edge in _EDGES])
        return binned(passed.sum(0) + 0.5, _LEVELS, smooth=True)
    # Comparing into a float tensor is vectorised on the CPU; comparing into a bool one is not.
    places, passed = torch.zeros_like(planes), torch.empty_like(planes)
    for edge in _EDGES:
        places += torch.ge(relative, edge, out=passed)
    return [(places.int(), None)]


def _relative_contrast(planes: Tensor, weights: Tensor) -> Bins:
    """Bin the range of each 3 × 3 block, relative to the region's geometric mean of it."""
    padded = pad(planes, (1, 1, 1, 1))
    logs = (_LEAST_RANGE - _least(-padded) - _least(padded)).log()
    mean = (shares(weights.flatten(1)) * logs.flatten(1)).sum(1).to(planes)[:, None, None]
    return binned((logs - mean) * _BINS_PER_E + _CONTRASTS / 2, _CONTRASTS, smooth=False)
