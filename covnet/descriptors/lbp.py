"""Local binary patterns (Ojala, Pietikäinen and Mäenpää 2002)."""

import math
from collections.abc import Iterator
from functools import partial
from itertools import pairwise, product

import torch
from torch import Tensor, nn
from torch.nn.functional import pad, softplus

from covnet.descriptors.checks import check_counts, check_images, check_positive
from covnet.descriptors.chunks import in_chunks
from covnet.descriptors.constants import constant, made_once
from covnet.descriptors.histogram import histogram
from covnet.descriptors.precision import grey_planes
from covnet.descriptors.regions import TINY, shares, with_weights
from covnet.descriptors.surrogate import with_surrogate

# A neighbour this close to the centre ties with it. The margin is above float32's rounding in
# [0, 1], and below the least true gap (2e-6) between 8-bit grey levels at 8 points and radius 1.
_TIE = 3e-7
# The width of the smooth comparison: two grey levels.
_SOFTNESS = 2 / 255
# Patterns are summed in float32, which holds whole numbers of this many bits.
_MAX_POINTS = 24
# Up to this many points, it is quicker to count every pattern than to classify every pixel.
_MAX_POINTS_COUNTED = 12
# Up to this many points, the product of all neighbours' odds fits into float32.
_MAX_POINTS_IN_FLOAT32 = 8


def lbp(
    x: Tensor,
    points: int = 8,
    radius: float = 1,
    *,
    mask: Tensor | None = None,
    invariant: bool = False,
    smooth: bool = False,
) -> Tensor:
    """Compute the share of each uniform local binary pattern.

    This is the histogram of ``skimage.feature.local_binary_pattern(..., "nri_uniform")``, summing
    to 1. The gradient is that of the smooth form, where each comparison is a sigmoid.

    Args:
        x: Images ``(B, 1, H, W)`` in [0, 1].
        points: Neighbours on the circle, from 2 to 24.
        radius: The circle's radius in pixels. Neighbours outside the image are black.
        mask: ``(B, 1, H, W)`` in [0, 1], which weights each pixel's vote. If it is empty, all
            shares are 0.
        invariant: Count a pattern and its rotations as one, as scikit-image's ``"uniform"`` does.
        smooth: Return the smooth form's values too.

    Returns:
        ``(B, points * (points - 1) + 3)``, or ``(B, points + 2)`` if invariant. The last share is
        that of all non-uniform patterns.

    Example:
        >>> shares = lbp(torch.zeros(1, 1, 8, 8))
        >>> shares.shape, shares.argmax().item()  # every neighbour ties with its centre
        (torch.Size([1, 59]), 57)
    """
    _check_options(points, radius)
    side = 2 * math.ceil(radius) + 1
    check_images(x, "LBP", (side, side))

    hard = partial(_hard_shares, points=points, radius=radius)
    soft = partial(_soft_shares, points=points, radius=radius)
    pullback = partial(_pullback, points=points, radius=radius)
    planes = grey_planes(x) if mask is None else with_weights(x, mask)
    values = soft(planes) if smooth else with_surrogate(hard, soft, planes, pullback, maps=2)
    if not invariant:
        return values
    runs = values[:, 1:-2].unflatten(1, (points - 1, points)).sum(2)
    return torch.cat([values[:, :1], runs, values[:, -2:]], 1)


class LBP(nn.Module):
    """Map ``(B, 1, H, W)`` to ``(B, points * (points - 1) + 3)`` with :func:`lbp`.

    With ``takes_mask``, a branch gives it its region's mask. Otherwise a branch blackens the rest
    of the slice, as the papers do.

    Example:
        >>> LBP()(torch.rand(2, 1, 32, 32)).shape
        torch.Size([2, 59])
    """

    def __init__(
        self, points: int = 8, radius: float = 1, invariant: bool = False, takes_mask: bool = False
    ) -> None:
        super().__init__()
        _check_options(points, radius)
        self.points = points
        self.radius = radius
        self.invariant = invariant
        self.takes_mask = takes_mask

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """Describe each image."""
        return lbp(x, self.points, self.radius, mask=mask, invariant=self.invariant)


def invariant_codes(planes: Tensor) -> Tensor:
    """Return each pixel's rotation-invariant code from 0 to 9, for 8 neighbours at radius 1."""
    ones = {pattern: pattern.bit_count() for pattern in _uniform_patterns(8)}
    codes = constant([ones.get(pattern, 9) for pattern in range(256)], torch.int32, planes.device)
    return codes.index_select(0, _patterns(planes, 8, 1).int().flatten()).view_as(planes)


def _check_options(points: int, radius: float) -> None:
    check_counts(points=points)
    check_positive(radius=radius)
    if not 2 <= points <= _MAX_POINTS:
        raise ValueError(f"points must be from 2 to {_MAX_POINTS}, got {points}")


def _offsets(points: int, radius: float) -> list[tuple[float, float]]:
    """List how far down and across each neighbour lies, rounded as scikit-image does."""
    angles = [2 * math.pi * point / points for point in range(points)]
    return [(round(-radius * math.sin(a), 5), round(radius * math.cos(a), 5)) for a in angles]


def _neighbours(planes: Tensor, points: int, radius: float) -> Iterator[Tensor]:
    """Yield each neighbour of every pixel, ``(B, H, W)``, anticlockwise from the right."""
    margin = math.ceil(radius)
    padded = pad(planes, (margin,) * 4)

    def shifted(source: Tensor, dim: int, offset: float) -> Tensor:
        whole = math.floor(offset)
        near = source.narrow(dim, margin + whole, planes.shape[dim])
        if offset == whole:
            return near
        return near.lerp(source.narrow(dim, margin + whole + 1, planes.shape[dim]), offset - whole)

    # Neighbours with the same horizontal offset share their horizontal interpolation.
    columns: dict[float, Tensor] = {}
    for down, across in _offsets(points, radius):
        if across not in columns:
            columns[across] = shifted(padded, 2, across)
        yield shifted(columns[across], 1, down)


def _uniform_patterns(points: int) -> list[int]:
    """List the bit patterns with at most one run of ones, in scikit-image's order of codes."""
    runs = [
        sum(1 << (bit - turn) % points for bit in range(length))
        for length in range(1, points)
        for turn in range(points)
    ]
    return [0, *runs, (1 << points) - 1]


def _patterns(planes: Tensor, points: int, radius: float) -> Tensor:
    """Return each pixel's bit pattern as a whole number, ``(B, H, W)`` in floating point."""
    centre = planes - _TIE
    # Comparing into a float tensor is vectorised on the CPU; comparing into a bool one is not.
    pattern, bit = torch.zeros_like(planes), torch.empty_like(planes)
    for point, neighbour in enumerate(_neighbours(planes, points, radius)):
        pattern.add_(torch.ge(neighbour, centre, out=bit), alpha=1 << point)
    return pattern


def _images_and_weights(planes: Tensor) -> tuple[Tensor, Tensor | None]:
    """Separate images from the weights that may be stacked on them."""
    return (planes, None) if planes.ndim == 3 else (planes[:, 0], planes[:, 1])


def _hard_shares(planes: Tensor, points: int, radius: float) -> Tensor:
    uniform = constant(_uniform_patterns(points), torch.int32, planes.device)

    def count(chunk: Tensor) -> Tensor:
        images, weights = _images_and_weights(chunk)
        patterns = _patterns(images, points, radius)
        weights = None if weights is None else weights.double()
        if points <= _MAX_POINTS_COUNTED:
            return histogram(patterns, 1 << points, weights).index_select(1, uniform)
        ordered, order = uniform.sort()
        patterns = patterns.int()
        rank = torch.searchsorted(ordered, patterns)
        codes = torch.where(ordered[rank] == patterns, order[rank], len(uniform))
        return histogram(codes, len(uniform) + 1, weights)[:, :-1]

    return _shares(in_chunks(count, planes), planes)


def _soft_shares(planes: Tensor, points: int, radius: float) -> Tensor:
    """Return the expected shares when each bit is 1 with a sigmoid's probability."""
    # Logarithms are in base 2, because exp2 is faster than exp.
    width = _SOFTNESS * math.log(2)
    images, weights = _images_and_weights(planes)
    logits = [(near - images).flatten(1) / width for near in _neighbours(images, points, radius)]
    # A pattern's log probability is that of all zeros plus the logits of its ones.
    zeros = -softplus(torch.stack(logits), beta=math.log(2)).sum(0)
    zeros = zeros if weights is None else zeros + weights.detach().flatten(1).log2()
    counts, runs = [zeros.exp2().sum(1)], [zeros] * points
    for length in range(points - 1):
        runs = [run + logits[length - turn] for turn, run in enumerate(runs)]
        counts += [run.exp2().sum(1) for run in runs]
    counts.append((runs[0] + logits[-1]).exp2().sum(1))
    return _shares(torch.stack(counts, dim=1), planes)


def _pullback(planes: Tensor, upstream: Tensor, points: int, radius: float) -> Tensor:
    """Return the gradient of the smooth form.

    The derivative of a pattern's probability with respect to a neighbour's logit is that
    probability times (the pattern's bit - the probability of that bit). A pattern's probability is
    the product of the odds of its ones, divided by the product of (1 + odds) over all neighbours.
    """
    images, weights = _images_and_weights(planes)
    dtype = images.dtype if points <= _MAX_POINTS_IN_FLOAT32 else torch.float64
    # The odds are bounded at no less than 2²⁴, and the patterns' weights are scaled down, so that
    # no product leaves the range of the type.
    exponent = math.frexp(torch.finfo(dtype).max)[1]
    bound, scale = 1.5 * exponent / points, 2.0 ** (-0.625 * exponent)

    # The ring goes round almost twice, so that any rotation of the neighbours is a slice of it.
    # It shares one block of memory with the other maps. The allocator would return separate blocks
    # to the system after each chunk, and getting them back is slow.
    work = images.new_empty(4 * points - 1, *images.shape, dtype=dtype)
    ring, covering, scratch = work.split([2 * points - 1, points, points])
    odds = ring[:points]
    scaled = images.to(dtype) / (_SOFTNESS * math.log(2))
    for neighbour, logit in zip(_neighbours(scaled, points, radius), odds, strict=True):
        torch.sub(neighbour, scaled, out=logit)
    odds.clamp_(-bound, bound).exp2_()
    ring[points:] = odds[:-1]

    # The last share is 1 minus the others, so its gradient is subtracted from theirs.
    by_pattern = (upstream[:, :-1] - upstream[:, -1:]).T.to(dtype)[..., None, None]
    peak = by_pattern.abs().amax(0).clamp_min(torch.finfo(dtype).tiny)
    total = _weighted_odds(ring, by_pattern / peak * scale, covering, scratch)

    denominators = odds.add_(1)
    d_logits = covering.addcdiv_(total, denominators)
    first, second = (half.prod(0) for half in denominators.chunk(2))
    factor = first.mul_(scale).mul_(second).reciprocal_()
    if weights is None:
        all_votes: Tensor | int = images[0].numel()
    else:
        factor.mul_(weights)
        all_votes = weights.sum((1, 2), keepdim=True).clamp_min(TINY)
    gradient = _spread_neighbours(d_logits.mul_(factor), radius) / all_votes * (peak / _SOFTNESS)
    gradient = gradient.to(planes.dtype)
    return gradient if weights is None else torch.stack([gradient, torch.zeros_like(gradient)], 1)


def _weighted_odds(ring: Tensor, by_pattern: Tensor, covering: Tensor, scratch: Tensor) -> Tensor:
    """Sum the uniform patterns' weights, each times the product of the odds of its ones.

    Horner's rule sums the runs of ones that start at each neighbour, and those that end just before
    it. The runs that cover a neighbour differ from those that cover the previous one by these two.

    Args:
        ring: ``(2 * points - 1, B, H, W)``, the odds of the neighbours, going round the circle.
        by_pattern: ``(patterns, B, 1, 1)`` weights, in the order of the codes.
        covering: ``(points, B, H, W)``. It gets, for each neighbour, the sum over the patterns
            in which that neighbour is 1, minus the sum over all patterns.
        scratch: Of the same shape. It is overwritten.

    Returns:
        ``(B, H, W)``, the sum over all patterns.
    """
    points = (len(ring) + 1) // 2
    odds = ring[:points]
    order = made_once(_codes_of_runs, points, device=ring.device)
    at_start, at_end = by_pattern.index_select(0, order).unflatten(0, (2, points - 1, points))
    # The CPU vectorises an operation only if at most one argument is constant along a row.
    starting, ending = (runs[0].repeat(1, 1, 1, ring.shape[3]) for runs in (at_start, at_end))
    first, second = (half.prod(0) for half in odds.chunk(2))
    all_ones = first.mul_(by_pattern[-1]).mul_(second)
    covering_first = second.zero_()
    for step, length in enumerate(range(points - 1, 0, -1)):
        if step:
            ahead, behind = ring.narrow(0, length, points), ring.narrow(0, step, points)
            starting = torch.addcmul(at_start[step], starting, ahead, out=covering)
            ending = torch.addcmul(at_end[step], ending, behind, out=scratch)
        # The runs from this start cover neighbour 0 if they are at least this long.
        start = (1 - length) % points
        covering_first.add_(starting[start]).mul_(odds[start])
    total = torch.mul(starting, odds, out=covering).sum(0).add_(all_ones).add_(by_pattern[0])
    covering.addcmul_(ending, ring[points - 1 :], value=-1)
    torch.add(covering_first, all_ones, out=covering[0]).sub_(total)
    for previous, change in pairwise(covering):
        change.add_(previous)
    return total


def _codes_of_runs(points: int, device: torch.device) -> Tensor:
    """List the codes of the runs of ones by length, longest first: by start, and again by end."""
    lengths = torch.arange(points - 1, 0, -1, device=device)[:, None]
    neighbours = torch.arange(points, device=device)
    turns = torch.stack([-neighbours.expand(points - 1, -1), lengths - neighbours]) % points
    return (1 + (lengths - 1) * points + turns).flatten()


def _spread_neighbours(d_differences: Tensor, radius: float) -> Tensor:
    """Return the gradient of the images, given that of each neighbour minus its centre."""
    points, _, height, width = d_differences.shape
    margin = math.ceil(radius)
    padded = pad(d_differences.sum(0).neg_(), (margin,) * 4)
    for gradient, offsets in zip(d_differences, _offsets(points, radius), strict=True):
        down, across = (
            [
                (margin + at, 1 - abs(offset - at))
                for at in sorted({math.floor(offset), math.ceil(offset)})
            ]
            for offset in offsets
        )
        for (top, vertical), (left, horizontal) in product(down, across):
            window = padded[:, top : top + height, left : left + width]
            window.add_(gradient, alpha=vertical * horizontal)
    return padded[:, margin:-margin, margin:-margin]


def _shares(uniform_counts: Tensor, planes: Tensor) -> Tensor:
    """Append the count of all other patterns, and divide by that of all votes."""
    weights, counted = _images_and_weights(planes)[1], uniform_counts.sum(1, keepdim=True)
    if weights is None:
        pixels = planes.shape[1] * planes.shape[2]
        return torch.cat([uniform_counts, pixels - counted], dim=1).to(planes.dtype) / pixels
    total = weights.detach().double().sum((1, 2))[:, None]
    return shares(torch.cat([uniform_counts, total - counted], dim=1)).to(planes.dtype)
