"""How well SURF's points survive a turn."""

import math

import torch

from covnet.descriptors import surf


def quarter_turn(x):
    """Each image's share of points found again: within 2 pixels, 20 % in scale and 15°."""
    before = surf(x).view(len(x), -1, 1, 4)
    after = surf(x.rot90(1, (2, 3))).view(len(x), 1, -1, 4)
    across, down = after[..., 0] - before[..., 1], after[..., 1] + before[..., 0] - (x.shape[3] - 1)
    same = (
        (torch.hypot(across, down) < 2)
        & ((after[..., 2] - before[..., 2]).abs() < 0.2 * before[..., 2])
        & ((after[..., 3] - before[..., 3] + math.pi / 2).cos() > math.cos(math.radians(15)))
    )
    return same.any(2).sum(1) / (before[..., 0, 2] > 0).sum(1)
