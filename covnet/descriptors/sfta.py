"""Segmentation-based fractal texture analysis (Costa, Humpire-Mamani and Traina 2012)."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from covnet.descriptors.checks import check_counts, check_images
from covnet.descriptors.chunks import in_chunks
from covnet.descriptors.constants import constant
from covnet.descriptors.histogram import histogram
from covnet.descriptors.otsu import otsu_thresholds
from covnet.descriptors.precision import grey_planes
from covnet.descriptors.surrogate import with_surrogate

_WHITE = 255
# The width of the smooth threshold, in grey levels.
_SOFTNESS = 2.0
# A pixel's memberships are the bits of one integer, at most an int16.
_MAX_THRESHOLDS = 8


def sfta(x: Tensor, thresholds: int = 4, *, smooth: bool = False) -> Tensor:
    """Describe the regions that multi-level Otsu thresholds cut from an image.

    The image is rounded to 256 grey levels. Its regions are the pixels above each threshold,
    then the pixels between each threshold and the next. The gradient is that of the smooth form,
    where membership is a sigmoid of the grey level; the thresholds themselves have none.

    Args:
        x: Images ``(B, 1, H, W)`` in [0, 1].
        thresholds: How many, at most 8.
        smooth: Return the smooth form's values too.

    Returns:
        ``(B, 3 * (2 * thresholds - 1))``: for each region, the box-counting dimension of its
        border, its mean grey and its share of the image. An empty region gives zeros.

    Example:
        >>> half = torch.zeros(1, 1, 64, 64)
        >>> half[..., 32:] = 0.8
        >>> sfta(half, thresholds=1)  # its border is a line
        tensor([[1.0000, 0.8000, 0.5000]])
    """
    _check_options(thresholds)
    check_images(x, "SFTA", (2, 2))

    hard = partial(_hard_features, thresholds=thresholds)
    soft = partial(_soft_features, thresholds=thresholds)
    return soft(grey_planes(x)) if smooth else with_surrogate(hard, soft, grey_planes(x))


class SFTA(nn.Module):
    """Map ``(B, 1, H, W)`` to ``(B, 3 * (2 * thresholds - 1))`` with :func:`sfta`.

    Example:
        >>> SFTA()(torch.rand(2, 1, 32, 32)).shape
        torch.Size([2, 21])
    """

    def __init__(self, thresholds: int = 4) -> None:
        super().__init__()
        _check_options(thresholds)
        self.thresholds = thresholds

    def forward(self, x: Tensor) -> Tensor:
        """Describe each image."""
        return sfta(x, self.thresholds)


def _check_options(thresholds: int) -> None:
    check_counts(thresholds=thresholds)
    if thresholds > _MAX_THRESHOLDS:
        raise ValueError(f"thresholds must be at most {_MAX_THRESHOLDS}, got {thresholds}")


def _threshold(planes: Tensor, thresholds: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return the uint8 grey levels ``(B, H, W)``, their histograms and their Otsu thresholds."""
    levels = in_chunks(lambda chunk: (chunk * _WHITE).clamp_(0, _WHITE).round_().byte(), planes)
    counts = in_chunks(lambda chunk: histogram(chunk, _WHITE + 1), levels)
    return levels, counts, otsu_thresholds(counts, thresholds)


def _regions(above: list[Tensor]) -> list[Tensor]:
    """Add to the memberships above each threshold those between it and the next."""
    return above + [low - high for low, high in pairwise(above)]


def _hard_features(planes: Tensor, thresholds: int) -> Tensor:
    greys, counts, cuts = _threshold(planes, thresholds)
    levels = torch.arange(_WHITE + 1, device=planes.device)
    region_counts = torch.stack(
        _regions([counts * (levels > cut[:, None]) for cut in cuts.T]), dim=1
    )

    # With a bit for each region, one pass over the pixels serves all regions.
    regions = region_counts.shape[1]
    packed = torch.zeros_like(greys, dtype=torch.uint8 if regions <= 8 else torch.int16)
    if torch.compiler.is_exporting():  # onnxruntime 1.20 has few operations on small integers
        greys, packed = greys.long(), packed.long()
    limits = cuts.to(greys.dtype).T[..., None, None]
    above = [torch.gt(greys, limit, out=torch.empty_like(greys)) for limit in limits]
    for bit, member in enumerate(_regions(above)):
        packed.add_(member, alpha=1 << bit)
    everywhere = (1 << regions) - 1
    patterns = torch.arange(everywhere + 1, device=planes.device)
    bits = constant([1 << bit for bit in range(regions)], patterns.dtype, planes.device)
    is_crossed = (patterns[:, None] & bits == 0).double()
    boxes = [
        in_chunks(lambda chunk: histogram(chunk, everywhere + 1), clear).double() @ is_crossed
        for clear in _clear_boxes(packed, torch.bitwise_and, everywhere)
    ]
    return _features(
        boxes,
        (region_counts * levels).sum(2).double() / _WHITE,
        region_counts.sum(2).double(),
        planes,
    )


def _soft_features(planes: Tensor, thresholds: int) -> Tensor:
    cuts = _threshold(planes.detach(), thresholds)[2].to(planes.dtype) + 0.5
    above = [torch.sigmoid((planes * _WHITE - cut[:, None, None]) / _SOFTNESS) for cut in cuts.T]
    members = torch.stack(_regions(above), dim=1)
    boxes = [(1 - clear).sum((2, 3)) for clear in _clear_boxes(members, torch.mul, 1)]
    return _features(boxes, (members * planes[:, None]).sum((2, 3)), members.sum((2, 3)), planes)


def _clear_boxes(
    members: Tensor, both: Callable[[Tensor, Tensor], Tensor], true: int
) -> Iterator[Tensor]:
    """Yield, for boxes of 1, 2, 4... pixels, which of them hold none of a region's border.

    A border pixel is a member with a non-member among its eight neighbours in the image.

    Args:
        members: ``(..., H, W)`` as packed bits or as probabilities.
        both: Logical "and" for that kind of value.
        true: Its logical "true".
    """
    padded = pad(members, (1, 1, 1, 1), value=true)
    tall = both(both(padded[..., :-2, :], padded[..., 1:-1, :]), padded[..., 2:, :])
    interior = both(both(tall[..., :-2], tall[..., 1:-1]), tall[..., 2:])
    clear = true - (members - interior)
    yield clear
    while max(clear.shape[-2:]) > 1:
        height, width = clear.shape[-2:]
        if height % 2 or width % 2:
            clear = pad(clear, (0, width % 2, 0, height % 2), value=true)
        clear = both(*clear.unflatten(-2, (-1, 2)).unbind(-2))
        clear = both(*clear.unflatten(-1, (-1, 2)).unbind(-1))
        yield clear


def _features(boxes: list[Tensor], grey: Tensor, size: Tensor, planes: Tensor) -> Tensor:
    """Turn each region's box counts, grey sum and pixel count, all ``(B, R)``, into features."""
    logs = torch.stack(boxes, dim=2).clamp_min(1).log()
    # The least-squares slope of log(count) against log(1 / box size).
    fineness = -math.log(2) * torch.arange(len(boxes), dtype=logs.dtype, device=logs.device)
    fineness = fineness - fineness.mean()
    dimension = (logs * fineness).sum(2) / fineness.square().sum()
    share = size / (planes.shape[1] * planes.shape[2])
    features = torch.stack([dimension, grey / size.clamp_min(1), share], dim=2)
    return features.flatten(1).to(planes.dtype)
