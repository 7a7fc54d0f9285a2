"""Local binary patterns (Ojala, Pietikäinen and Mäenpää 2002)."""

import math
from collections.abc import Iterator
from functools import partial
from itertools import product

import torch
from torch import Tensor, nn
from torch.nn.functional import pad, softplus

from covnet.descriptors.checks import check_counts, check_images, check_positive
from covnet.descriptors.chunks import in_chunks
from covnet.descriptors.constants import constant
from covnet.descriptors.histogram import histogram
from covnet.descriptors.precision import grey_planes
from covnet.descriptors.regions import shares, with_weights
from covnet.descriptors.surrogate import with_surrogate

# A neighbour this close to the centre ties with it. The margin is above float32's rounding in
# [0, 1], and below the least true gap (2e-6) between 8-bit grey levels at 8 points and radius 1.
_TIE = 3e-7
# The width of the smooth comparison: two grey levels.
_SOFTNESS = 2 / 255
# Patterns are summed in float32, which holds whole numbers of this many bits.
_MAX_POINTS = 24
# Up to here it is quicker to count every pattern than to classify every pixel.
_MAX_POINTS_COUNTED = 12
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
    pullback = partial(_pullback, points=points, radius=radius) if mask is None else None
    planes = grey_planes(x) if mask is None else with_weights(x, mask)
    found = soft(planes) if smooth else with_surrogate(hard, soft, planes, pullback)
    if not invariant:
        return found
    runs = found[:, 1:-2].unflatten(1, (points - 1, points)).sum(2)
    return torch.cat([found[:, :1], runs, found[:, -2:]], 1)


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
    return codes.index_select(0, _patterns(planes, 8, 1).flatten()).view_as(planes)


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

    # Neighbours above one another share the interpolation across.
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
    """Return each pixel's bit pattern, ``(B, H, W)`` int32."""
    centre = planes - _TIE
    # Comparing into a float tensor is vectorised on the CPU; comparing into a bool one is not.
    pattern, bit = torch.zeros_like(planes), torch.empty_like(planes)
    for point, neighbour in enumerate(_neighbours(planes, points, radius)):
        pattern.add_(torch.ge(neighbour, centre, out=bit), alpha=1 << point)
    return pattern.int()


def _apart(planes: Tensor) -> tuple[Tensor, Tensor | None]:
    """Separate images from the weights that may be stacked on them."""
    return (planes, None) if planes.ndim == 3 else (planes[:, 0], planes[:, 1])


def _hard_shares(planes: Tensor, points: int, radius: float) -> Tensor:
    uniform = constant(_uniform_patterns(points), torch.int32, planes.device)

    def count(chunk: Tensor) -> Tensor:
        images, weights = _apart(chunk)
        patterns = _patterns(images, points, radius)
        weights = None if weights is None else weights.double()
        if points <= _MAX_POINTS_COUNTED:
            return histogram(patterns, 1 << points, weights).index_select(1, uniform)
        ordered, order = uniform.sort()
        rank = torch.searchsorted(ordered, patterns)
        codes = torch.where(ordered[rank] == patterns, order[rank], len(uniform))
        return histogram(codes.int(), len(uniform) + 1, weights)[:, :-1]

    return _shares(in_chunks(count, planes), planes)


def _soft_shares(planes: Tensor, points: int, radius: float) -> Tensor:
    """Return the expected shares when each bit is 1 with a sigmoid's probability."""
    # Logarithms are in base 2, whose exponential is the quicker.
    width = _SOFTNESS * math.log(2)
    images, weights = _apart(planes)
    logits = [(near - images).flatten(1) / width for near in _neighbours(images, points, radius)]
    # A pattern's log chance is that of all zeros plus the logits of its ones.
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

    A pattern's chance changes with a neighbour's logit by that chance times (bit - probability).
    So each neighbour needs the weighted chances of the runs of ones that cover it, and those
    differ from the previous neighbour's by the runs that start here or have just ended.
    """
    # Chances are products of odds, which need no exponential each. They are scaled to use the
    # whole range of the type, and the odds are bounded so that none leaves it: beyond 1e9.
    dtype = planes.dtype if points <= _MAX_POINTS_IN_FLOAT32 else torch.float64
    exponent = math.frexp(torch.finfo(dtype).max)[1] - 6
    bound = 2 * exponent / points
    zeros, odds = torch.full_like(planes, 2.0**exponent, dtype=dtype), []
    chance, own = torch.empty_like(zeros), torch.empty_like(zeros)
    for near in _neighbours(planes, points, radius):
        logit = (near - planes).to(dtype).mul_(1 / (_SOFTNESS * math.log(2)))
        odds.append(logit.clamp_(-bound, bound).exp2_())
        zeros.div_(torch.add(odds[-1], 1, out=chance))

    lead = (upstream[:, :-1] - upstream[:, -1:]).T.to(dtype)[..., None, None]
    peak = lead.abs().amax(0).clamp_min(torch.finfo(dtype).tiny)
    weights = (lead / peak).unbind()
    steps, total = [torch.zeros_like(zeros) for _ in odds], zeros * weights[0]
    for turn in range(points):
        start = -turn % points
        for length in range(1, points):
            end, weight = (start + length) % points, weights[1 + (length - 1) * points + turn]
            if length == 1:
                torch.mul(torch.mul(zeros, odds[start], out=chance), weight, out=own)
            else:
                own.addcmul_(chance.mul_(odds[end - 1]), weight)
            if end:
                steps[end].addcmul_(chance, weight, value=-1)
            else:  # only the longer runs from this start cover neighbour 0
                steps[0].sub_(own)
        total.add_(own)
        for point in {start, 0}:
            steps[point].add_(own)
    all_ones = chance.mul_(odds[0]).mul_(weights[-1])
    total.add_(all_ones)
    covering = all_ones
    for step, own_odds in zip(steps, odds, strict=True):
        covering.add_(step)
        probability = own_odds.div_(torch.add(own_odds, 1, out=own))
        torch.addcmul(covering, probability, total, value=-1, out=step)
    gradient = _spread_neighbours(steps, radius) * 2.0**-exponent
    return gradient.mul_(peak / (planes[0].numel() * _SOFTNESS)).to(planes.dtype)


def _spread_neighbours(of_neighbours: list[Tensor], radius: float) -> Tensor:
    """Return the gradient of the images, given that of each neighbour's lead over its centre."""
    points, (count, height, width) = len(of_neighbours), of_neighbours[0].shape
    margin = math.ceil(radius)
    padded = of_neighbours[0].new_zeros(count, height + 2 * margin, width + 2 * margin)
    centres = padded[:, margin:-margin, margin:-margin]
    for gradient, offsets in zip(of_neighbours, _offsets(points, radius), strict=True):
        centres.sub_(gradient)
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
    return centres


def _shares(uniform_counts: Tensor, planes: Tensor) -> Tensor:
    """Append the count of all other patterns, and divide by that of all votes."""
    weights, counted = _apart(planes)[1], uniform_counts.sum(1, keepdim=True)
    if weights is None:
        pixels = planes.shape[1] * planes.shape[2]
        return torch.cat([uniform_counts, pixels - counted], dim=1).to(planes.dtype) / pixels
    total = weights.detach().double().sum((1, 2))[:, None]
    return shares(torch.cat([uniform_counts, total - counted], dim=1)).to(planes.dtype)
