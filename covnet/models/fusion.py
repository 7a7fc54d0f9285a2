"""Joining the branches' scaled features into the one vector that the head sees.

A fusion is made from each branch's number of features. It maps each branch's (B, D) features, by
name, to (B, F).
"""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from covnet import registry


class Concatenation(nn.Module):
    """Puts the features side by side, as the papers do."""

    def __init__(self, widths: Mapping[str, int]) -> None:
        super().__init__()

    def forward(self, blocks: Mapping[str, Tensor]) -> Tensor:
        """Return (B, the sum of the widths)."""
        return torch.cat(list(blocks.values()), 1)


class Gated(nn.Module):
    """Projects each branch to one width, and mixes them by gates that depend on the slice.

    This is the gated multimodal unit of Arevalo et al. (2017), with the gates computed from the
    projections and summing to 1. So a long branch has no more say than a short one.

    Example:
        >>> Gated({"cnn": 512, "hu": 7})({"cnn": torch.rand(3, 512), "hu": torch.rand(3, 7)}).shape
        torch.Size([3, 128])
    """

    def __init__(self, widths: Mapping[str, int], width: int = 128) -> None:
        super().__init__()
        self.projections = nn.ModuleList(
            nn.Sequential(nn.Linear(features, width), nn.LayerNorm(width), nn.Tanh())
            for features in widths.values()
        )
        self.gates = nn.Linear(len(widths) * width, len(widths) * width)

    def forward(self, blocks: Mapping[str, Tensor]) -> Tensor:
        """Return (B, width)."""
        pairs = zip(self.projections, blocks.values(), strict=True)
        projected = torch.stack([projection(block) for projection, block in pairs], 1)
        gates: Tensor = self.gates(projected.flatten(1)).view_as(projected).softmax(1)
        return (gates * projected).sum(1)


registry.add_built_in("fusion", concat=Concatenation, gated=Gated)
