"""From a CNN's or transformer's feature maps to one vector."""

from collections.abc import Sequence

import torch
from torch import Tensor

from covnet.imaging import resize
from covnet.models.masks import lesion_logits


def pool_stages(stages: Sequence[Tensor], lungs: Tensor | None = None) -> Tensor:
    """Join the mean and maximum of each (B, C, h, w) map, and the same within (B, 1, H, W) lungs.

    A slice without a mask counts as all lung.

    Example:
        >>> maps = torch.tensor([[[[1.0, 2.0], [3.0, 6.0]]]])
        >>> pool_stages([maps], lungs=maps < 2.5)
        tensor([[3.0000, 6.0000, 1.5000, 2.0000]])
    """
    pooled = []
    for maps in (stage.float() for stage in stages):
        pooled += [maps.mean((2, 3)), maps.amax((2, 3))]
        if lungs is not None:
            share = resize(lungs.float(), (maps.size(2), maps.size(3)))
            share = share.where(share.amax((2, 3), keepdim=True) > 0, 1)
            # Half of the fullest cell, so that a lung smaller than one cell still has a maximum.
            outside = share < share.amax((2, 3), keepdim=True) / 2
            pooled += [
                (maps * share).sum((2, 3)) / share.sum((2, 3)),
                maps.masked_fill(outside, -torch.inf).amax((2, 3)),
            ]
    return torch.cat(pooled, 1)


def pool_lungs(stages: Sequence[Tensor], lungs: Tensor) -> Tensor:
    """Join the mean and standard deviation of (B, C, h, w) maps within (B, 1, H, W) lungs.

    The deviation tells patchy disease from even disease. A slice without a mask counts as all lung.
    """
    pooled = []
    for maps in (stage.float() for stage in stages):
        weights = resize(lungs, (maps.size(2), maps.size(3))) + 1e-6
        weights = weights / weights.sum((2, 3), keepdim=True)
        mean = (maps * weights).sum((2, 3), keepdim=True)
        pooled += [mean.flatten(1), (((maps - mean).square() * weights).sum((2, 3)) + 1e-12).sqrt()]
    return torch.cat(pooled, 1)


def pool_lesions(stages: Sequence[Tensor], lesion_score: Tensor) -> Tensor:
    """Join the means of (B, C, h, w) maps, weighted by the root of each cell's lesion share.

    In a healthy slice, this describes what looks most like a lesion. The root lets the lung
    around a lesion count a little, which transfers better than the share or its square.
    """
    lesions, pooled = lesion_logits(lesion_score).sigmoid(), []
    for maps in (stage.float() for stage in stages):
        weights = resize(lesions, (maps.size(2), maps.size(3))).sqrt()
        pooled.append((maps * (weights / weights.sum((2, 3), keepdim=True))).sum((2, 3)))
    return torch.cat(pooled, 1)
