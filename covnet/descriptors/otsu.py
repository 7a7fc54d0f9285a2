"""Multi-level Otsu thresholds."""

import torch
from torch import Tensor

from covnet.descriptors.chunks import split


def otsu_thresholds(counts: Tensor, thresholds: int) -> Tensor:
    """Find the thresholds that maximise the variance between classes, by dynamic programming.

    Args:
        counts: Histograms ``(B, levels)``.
        thresholds: How many to find.

    Returns:
        ``(B, thresholds)`` rising int64 levels, each the last of the class beneath it. Of equally
        good answers the lowest is given, so thresholds repeat where levels are too few.

    Example:
        >>> otsu_thresholds(torch.tensor([[5, 5, 0, 0, 9, 0, 0, 4]]), 2)
        tensor([[1, 4]])
    """
    levels = torch.arange(counts.shape[1], device=counts.device)
    sizes, sums = counts.cumsum(1).double(), (counts * levels).cumsum(1).double()
    backwards = torch.zeros(len(levels), len(levels), dtype=torch.float64, device=counts.device)
    backwards.masked_fill_(levels[:, None] < levels, -torch.inf)
    found = []
    for chunk in split(torch.stack([sizes, sums], 1)[..., None].expand(-1, -1, -1, len(levels))):
        size, total = chunk[..., 0].unbind(1)
        gain = _gain(size[:, :, None] - size[:, None], total[:, :, None] - total[:, None])
        gain += backwards
        best = [_gain(size.clone(), total.clone())]
        for _ in range(thresholds - 1):
            best.append((gain + best[-1][:, None]).amax(2))
        pictures = torch.arange(len(chunk), device=counts.device)
        ends = [torch.full_like(pictures, len(levels) - 1)]
        for below in reversed(best):
            ends.append((gain[pictures, ends[-1]] + below).argmax(1))
        found.append(torch.stack(ends[:0:-1], dim=1))
    return torch.cat(found)


def _gain(size: Tensor, total: Tensor) -> Tensor:
    return total.mul_(total).div_(size.clamp_min_(1))
