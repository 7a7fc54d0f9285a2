"""Keeping a branch's features of highest entropy."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn

_BINS = 256


class EntropySelection(nn.Module):
    """Keeps the features whose 256-bin histograms over the training set have the most entropy."""

    kept: Tensor

    def __init__(self, features: int, keep: int) -> None:
        super().__init__()
        self.features = features
        self.register_buffer("kept", torch.arange(keep))

    def fit(
        self,
        batches: Callable[[], Iterable[Tensor]],
        gather: Callable[[Tensor], list[Tensor]] = lambda share: [share],
    ) -> None:
        """Choose the features in two passes over the training set.

        Args:
            batches: Yields the features of the training set, or of a share of it.
            gather: Returns a statistic of this share with that of all others.
        """
        low, high = torch.full((2, self.features), torch.inf) * torch.tensor([[1], [-1]])
        for batch in batches():
            low, high = low.minimum(batch.amin(0).cpu()), high.maximum(batch.amax(0).cpu())
        low = torch.stack(gather(low)).amin(0).double()
        span = (torch.stack(gather(high)).amax(0) - low).clamp_min(1e-300)
        counts = torch.zeros(_BINS, self.features)
        for batch in batches():
            bins = ((batch.cpu() - low) / span * _BINS).long().clamp(0, _BINS - 1)
            counts.scatter_add_(0, bins, torch.ones(bins.shape))
        counts = torch.stack(gather(counts)).sum(0).double()
        entropy = torch.special.entr(counts / counts.sum(0)).sum(0).round(decimals=10)
        self.kept.copy_(
            entropy.argsort(descending=True, stable=True)[: len(self.kept)].sort().values
        )

    def forward(self, features: Tensor) -> Tensor:
        """Return the kept columns of (B, D) features, in their order."""
        return features[:, self.kept]
