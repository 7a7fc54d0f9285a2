"""Keeping a branch's features of highest entropy."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn

from covnet import ranks

_BINS = 256


class EntropySelection(nn.Module):
    """Keeps the features whose 256-bin histograms over the training part have the most entropy."""

    kept: Tensor

    def __init__(self, features: int, keep: int) -> None:
        super().__init__()
        self.features = features
        self.register_buffer("kept", torch.arange(keep))

    def fit(self, batches: Callable[[], Iterable[Tensor]]) -> None:
        """Choose the features in two passes over this rank's share of the training part."""
        low, high = torch.full((2, self.features), torch.inf) * torch.tensor([[1], [-1]])
        for batch in batches():
            low, high = low.minimum(batch.amin(0).cpu()), high.maximum(batch.amax(0).cpu())
        low = torch.stack(ranks.gather(low)).amin(0).double()
        span = (torch.stack(ranks.gather(high)).amax(0) - low).clamp_min(1e-300)
        counts = torch.zeros(_BINS, self.features)
        for batch in batches():
            bins = ((batch.cpu() - low) / span * _BINS).long().clamp(0, _BINS - 1)
            counts.scatter_add_(0, bins, torch.ones(bins.shape))
        counts = ranks.total(counts.to(self.kept.device)).double()
        entropy = torch.special.entr(counts / counts.sum(0)).sum(0).round(decimals=10)
        self.kept.copy_(
            entropy.argsort(descending=True, stable=True)[: len(self.kept)].sort().values
        )

    def forward(self, features: Tensor) -> Tensor:
        """Return the kept columns of (B, D) features, in their order."""
        return features[:, self.kept]
