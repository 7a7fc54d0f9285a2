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
_OFFSETS = tuple(offset for distance in _DISTANCES for offset in ((0, distance), (distance, 0)))
# The quartiles are read from a histogram of the grey levels with this many steps.
_STEPS = _GREYS**2
# The width of the smooth form's edges, in interquartile ranges.
_SOFTNESS = 0.15
# Half a grey level is added to each local range, so that a flat block has a logarithm.
_LEAST_RANGE = 2e-3
# The contrast rises by this many bins when the local range grows by a factor of e.
_BINS_PER_E = 2.2
# A step counts as holding at least this share, or rounding could move a quartile across it.
_EMPTY = 1e-4
# This is added to each share, so that its square root has a finite gradient at 0.
_FLOOR = 1e-6

# A code from 0 to 8 is the number of adjacent neighbours that are at least as bright as the pixel.
_CODE_MEANINGS = (
    *("bright spots", "ends of bright lines", "sharp bright corners", "blunt bright corners"),
    *("straight edges", "blunt dark corners", "sharp dark corners", "ends of dark lines"),
    *("dark spots or flat areas", "irregular patterns or thin lines"),
)
# Levels are relative to the region's median, and contrasts to its usual contrast.
_LEVEL_MEANINGS = (
    *("unusually dark", "dark", "fairly dark", "slightly dark"),
    *("slightly bright", "fairly bright", "bright", "unusually bright"),
)
_GREY_MEANINGS = ("very dark grey", "dark grey", "light grey", "very light grey")
_CONTRAST_MEANINGS = (
    *("flat", "very smooth", "smooth", "rather smooth"),
    *("rather rough", "rough", "very rough", "the roughest"),
)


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
    values = soft(stacked) if smooth else with_surrogate(partial(in_chunks, hard), soft, stacked)
    return ((values + _FLOOR).sqrt() - math.sqrt(_FLOOR)).to(stacked.dtype)


class Texture(nn.Module):
    """Map ``(B, 1, H, W)``, and any mask, to ``(B, 286 * scales)`` with :func:`texture`.

    Attributes:
        names: A short name for each value.
        meanings: What each value counts, in plain words. They are the same at every scale.

    Example:
        >>> Texture().names[:2]
        ['224_lbp0', '224_lbp1']
    """

    branch_defaults: ClassVar = {"region": "lungs", "mask": "unet"}

    def __init__(self, size: int = 224, scales: int = 3) -> None:
        super().__init__()
        _check_options(size, scales)
        self.size, self.scales = size, scales
        features = list(product(range(scales), _features()))
        self.names = [f"{size >> scale}_{name}" for scale, (name, _) in features]
        self.meanings = [meaning for _, (_, meaning) in features]

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """Describe each image."""
        return texture(x, self.size, self.scales, mask=mask)


def _check_options(size: int, scales: int) -> None:
    check_counts(size=size, scales=scales)
    if size % (factor := 2 ** (scales - 1)) or size < 8 * factor:
        raise ValueError(f"size must be a multiple of {factor}, and {8 * factor} or more")


def _features() -> Iterator[tuple[str, str]]:
    """Yield the name and the meaning of one scale's values, in the order of `_histograms`."""
    codes = [(f"lbp{n}", meaning) for n, meaning in enumerate(_CODE_MEANINGS)]
    levels = [(f"level{n}", meaning) for n, meaning in enumerate(_LEVEL_MEANINGS)]
    zones = [("rim", "near the edge of the region"), ("core", "deep inside the region")]
    yield from codes
    for (code, pattern), (level, tone) in product(codes, levels):
        yield f"{code}_{level}", f"{pattern} among {tone} pixels"
    for (zone, where), (code, pattern) in product(zones, codes):
        yield f"{zone}_{code}", f"{pattern} {where}"
    for (zone, where), (level, tone) in product(
        [*zones, ("border", "on the outline of the region")], levels
    ):
        yield f"{zone}_{level}", f"{tone} pixels {where}"
    for n in range(_GREYS):
        shade = _GREY_MEANINGS[n**2 * len(_GREY_MEANINGS) // _STEPS]
        yield f"grey{n}", f"{shade} pixels (grey level {n**2} to {(n + 1) ** 2 - 1} of 255)"
    for distance, (a, b) in product(_DISTANCES, _PAIRS):
        beside = "next to" if distance == 1 else f"{distance} pixels from"
        meaning = f"{levels[a][1]} pixels {beside} {levels[b][1]} ones"
        yield f"distance{distance}_level{a}_level{b}", meaning
    for (n, contrast), (level, tone) in product(enumerate(_CONTRAST_MEANINGS), levels):
        yield f"contrast{n}_{level}", f"{tone} pixels in {contrast} surroundings"


def _shares(stacked: Tensor, size: int, scales: int, smooth: bool) -> Tensor:
    planes, weights = stacked.unbind(1)
    layers = torch.stack([planes, weights.detach(), (weights > 0).to(planes)], 1)
    pyramid = [_close_up(layers, size)]
    for _ in range(scales - 1):
        rows = pyramid[-1][:, :, ::2] + pyramid[-1][:, :, 1::2]
        pyramid.append((rows[..., ::2] + rows[..., 1::2]) / 4)
    # The rim is two pixels of the coarsest scale deep.
    core = (_eroded(_eroded(pyramid[-1][:, 2].detach())) > 0.75).int()
    by_scale: list[list[Tensor]] = []
    for layers in reversed(pyramid):
        planes, weights, inside = layers.unbind(1)
        histograms = _histograms(planes, weights.detach(), inside.detach(), core, smooth)
        by_scale.insert(0, [counts.flatten(1) for counts in histograms])
        if layers is not pyramid[0]:
            core = core[:, :, None, :, None].expand(-1, -1, 2, -1, 2).flatten(3).flatten(1, 2)
    # Each kind of histogram is normalised for all scales at once.
    kinds = [shares(torch.stack(counts, 1)) for counts in zip(*by_scale, strict=True)]
    return torch.cat(kinds, 2).flatten(1)


def _close_up(layers: Tensor, size: int) -> Tensor:
    """Resample, bilinearly and to a square, the box around what the last layer marks."""
    count, depth = layers.shape[:2]
    steps = (torch.arange(size, device=layers.device, dtype=torch.float64) + 0.5) / size
    marked = layers[:, -1].detach()
    for axis, occupied in ((2, marked.amax(2) > 0), (3, marked.amax(1) > 0)):
        last = occupied.size(1) - 1
        pixels = torch.arange(last + 1, device=layers.device, dtype=torch.float64)
        start = pixels.where(occupied, last).amin(1, keepdim=True)
        span = pixels.where(occupied, 0).amax(1, keepdim=True) + 1 - start
        centres = (start + steps * span - 0.5).clamp(0, last)
        centres = centres[:, None, :, None] if axis == 2 else centres[:, None, None, :]
        shape = (count, depth, size, layers.size(3) if axis == 2 else size)
        before, after = centres.floor(), centres.ceil()
        near, far = (layers.gather(axis, ends.long().expand(shape)) for ends in (before, after))
        layers = near + (far - near) * (centres - before).to(layers.dtype)
    return layers


def _block_minimum(padded: Tensor) -> Tensor:
    """Return the minimum of each 3 × 3 block."""
    rows = padded[:, :-2].minimum(padded[:, 1:-1]).minimum(padded[:, 2:])
    return rows[..., :-2].minimum(rows[..., 1:-1]).minimum(rows[..., 2:])


def _eroded(inside: Tensor) -> Tensor:
    return _block_minimum(pad(inside, (1, 1, 1, 1)))


def _histograms(
    planes: Tensor, weights: Tensor, inside: Tensor, core: Tensor, smooth: bool
) -> Iterator[Tensor]:
    # Only a pixel whose neighbours are in the region too has a pattern and a contrast.
    interior = _eroded(inside)
    inner_weights = (weights * interior).double()
    greys = votes(inner_weights, (binned(planes * _STEPS, _STEPS, smooth=smooth), _STEPS))
    levels = _relative_levels(planes, shares(greys), smooth), _LEVELS
    codes = [(invariant_codes(planes.detach()), None)], _CODES
    contrasts = _relative_contrast(planes.detach(), inner_weights), _CONTRASTS
    with_contrast = votes(inner_weights, ([(core, None)], 2), codes, contrasts, levels)
    joint = with_contrast.sum(3)
    yield from (joint.sum((1, 3)), joint.sum(1), *joint.sum(3).unbind(1), *joint.sum(2).unbind(1))
    yield votes(weights * (1 - interior) * (inside > 0.9), levels)
    # These bins are equal in the square root of the grey level, and so finer for dark lung.
    ends = constant([n**2 - 1 for n in range(1, _GREYS + 1)], torch.int64, planes.device)
    up_to = greys.cumsum(1).index_select(1, ends)
    yield (up_to - pad(up_to[:, :-1], (1, 0))).clamp_min(0)
    upper = constant([a * _LEVELS + b for a, b in _PAIRS], torch.int64, planes.device)
    pairs = pair_votes(*levels, inner_weights, _OFFSETS).unflatten(1, (len(_DISTANCES), 2)).sum(2)
    yield from pairs.flatten(2).index_select(2, upper).unbind(1)
    yield with_contrast.sum((1, 2))


def _relative_levels(planes: Tensor, greys: Tensor, smooth: bool) -> Bins:
    """Bin each pixel's distance from the region's median, given the shares of its grey levels."""
    below = (greys.cumsum(1) - greys)[:, None]
    quartiles = constant((0.25, 0.5, 0.75), greys.dtype, greys.device)[:, None]
    # Each step of the grey scale counts with the part of its pixels that lies under the quartile.
    under = ((quartiles - below) / greys.clamp_min(_EMPTY)[:, None]).clamp(0, 1)
    low, middle, high = (under.sum(2) / _STEPS)[..., None, None].unbind(1)
    relative = (planes - middle.to(planes)) / (high - low).clamp_min(1 / _STEPS).to(planes)
    edges = constant(_EDGES, planes.dtype, planes.device)[:, None, None, None]
    if smooth:
        passed = ((relative - edges) / _SOFTNESS).sigmoid()
        return binned(passed.sum(0) + 0.5, _LEVELS, smooth=True)
    # Comparing into a float tensor is vectorised on the CPU; comparing into a bool one is not.
    passed = torch.ge(relative, edges, out=planes.new_empty(len(_EDGES), *planes.shape))
    return [(passed.sum(0).int(), None)]


def _relative_contrast(planes: Tensor, weights: Tensor) -> Bins:
    """Bin the range of each 3 × 3 block, relative to the region's geometric mean of it."""
    padded = pad(planes, (1, 1, 1, 1))
    logs = (_LEAST_RANGE - _block_minimum(-padded) - _block_minimum(padded)).log()
    mean = (shares(weights.flatten(1)) * logs.flatten(1)).sum(1).to(planes)[:, None, None]
    return binned((logs - mean) * _BINS_PER_E + _CONTRASTS / 2, _CONTRASTS, smooth=False)
