"""Multi-level Otsu thresholds."""

import torch
from torch import Tensor

from covnet.descriptors.chunks import in_chunks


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
    running = torch.stack([counts, counts * levels], dim=1).cumsum(2).double()
    # This penalty rules out classes that would end before they start.
    penalty = running.new_zeros(len(levels), len(levels))
    penalty.masked_fill_(levels[:, None] < levels, -torch.inf)

    def solve(chunk: Tensor) -> Tensor:
        size, total = chunk.unbind(1)
        # gain[:, j, i] is the gain of the class that holds the levels i + 1 to j.
        gain = _gain(size[:, :, None] - size[:, None], total[:, :, None] - total[:, None])
        gain += penalty
        # best[k][:, j] is the most that k + 1 classes gain from levels 0 to j.
        best = [_gain(size.clone(), total.clone())]
        for _ in range(thresholds - 1):
            best.append((gain + best[-1][:, None]).amax(2))
        images = torch.arange(chunk.shape[0], device=counts.device)
        ends = [torch.full_like(images, len(levels) - 1)]
        for below in reversed(best):
            ends.append((gain[images, ends[-1]] + below).argmax(1))
        return torch.stack(ends[:0:-1], dim=1)

    # The table of gains is levels / 2 times the size of the running sums.
    return in_chunks(solve, running, maps=(len(levels) + 1) // 2)


def _gain(size: Tensor, total: Tensor) -> Tensor:
    """Return a class's size times its squared mean, overwriting both arguments."""
    return total.mul_(total).div_(size.clamp_min_(1))
