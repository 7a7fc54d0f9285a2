"""Bringing each branch's features to a common scale."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn

_MOMENTUM = 0.1
_CONSTANT = 1e-12  # a variance below this is rounding
_MAX_SCALED = 8  # a feature that barely varied in training must not explode on a new slice


class Scaler(nn.Module):
    """Centres features and divides them by their spread.

    Args:
        features: The number of features.
        shared: Divide all features by one number, in place of each by its own.
        running: The features change as training goes on. Steps then use the statistics of the
            global batch and keep a running mean of them, as batch norm does. Otherwise only `fit`
            sets them.

    Attributes:
        total: Sums statistics over all that holds a share of the batch. By default that is all.
    """

    mean: Tensor
    variance: Tensor
    steps: Tensor

    def __init__(self, features: int, *, shared: bool, running: bool) -> None:
        super().__init__()
        self.shared = shared
        self.running = running
        self.total: Callable[[Tensor], Tensor] = torch.clone
        self.register_buffer("mean", torch.zeros(features))
        self.register_buffer("variance", torch.ones(features))
        self.register_buffer("steps", torch.tensor(0))

    @torch.no_grad()
    def fit(self, batches: Iterable[Tensor]) -> None:
        """Set the statistics from the batches of the training set."""
        sums = self.mean.new_zeros(3, len(self.mean), dtype=torch.float64)
        for batch in batches:
            sums[0] += len(batch)
            sums[1] += batch.double().sum(0)
            sums[2] += batch.double().square().sum(0)
        count, total, squares = self.total(sums)
        self.mean.copy_(total / count)
        self.variance.copy_((squares / count - (total / count).square()).clamp_min(0))

    def forward(self, features: Tensor) -> Tensor:
        """Scale (B, D) float32 features."""
        mean, variance = self.mean, self.variance
        if self.running and self.training:
            sums = self.total(torch.cat([features.sum(0), features.new_full((1,), len(features))]))
            count = sums[-1].detach()
            mean = sums[:-1] / count
            variance = self.total((features - mean).square().sum(0)) / count
            with torch.no_grad():
                self.steps += 1
                weight = (1 / self.steps).clamp_min(_MOMENTUM)
                self.mean.lerp_(mean, weight)
                self.variance.lerp_(variance, weight)
        spread = variance.mean() if self.shared else variance
        scaled = (features - mean) * (spread.clamp_min(_CONSTANT).rsqrt() * (spread > _CONSTANT))
        return scaled if self.shared else scaled.clamp(-_MAX_SCALED, _MAX_SCALED)
