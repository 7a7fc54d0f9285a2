"""Bringing each branch's features to a common scale."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn

_MOMENTUM = 0.1
_CONSTANT = 1e-12  # A variance below this comes from rounding alone.
_MAX_SCALED = 8  # A feature that barely varied in training could otherwise be huge on a new slice.


class Scaler(nn.Module):
    """Centres features and divides them by their spread.

    Args:
        features: The number of features.
        shared: Divide all features by one number, in place of each by its own.
        running: The features change as training goes on. Steps then use the statistics of the
            global batch and keep a running mean of them, as batch norm does. Otherwise only `fit`
            sets them.

    Attributes:
        total: Sums a statistic over all processes that hold a share of the batch, if there are any
            others.
    """

    mean: Tensor
    variance: Tensor
    steps: Tensor

    def __init__(self, features: int, *, shared: bool, running: bool) -> None:
        super().__init__()
        self.shared = shared
        self.running = running
        self.total: Callable[[Tensor], Tensor] | None = None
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
        count, total, squares = self.total(sums) if self.total else sums
        self.mean.copy_(total / count)
        self.variance.copy_((squares / count - (total / count).square()).clamp_min(0))

    def forward(self, features: Tensor) -> Tensor:
        """Scale (B, D) float32 features."""
        mean, variance = self.mean, self.variance
        if self.running and self.training:
            mean, variance = self._batch_statistics(features)
            with torch.no_grad():
                weight = self.steps.add_(1).reciprocal().clamp_min(_MOMENTUM)
                self.mean.lerp_(mean, weight)
                self.variance.lerp_(variance, weight)
        spread = variance.mean() if self.shared else variance
        # A constant feature is divided by infinity, and so becomes 0. `rsqrt` would export to
        # a square root, which onnxruntime 1.20 takes to be NaN for infinity.
        factor = nn.functional.threshold(spread, _CONSTANT, torch.inf).pow(-0.5)
        scaled = (features - mean) * factor
        return scaled if self.shared else nn.functional.hardtanh(scaled, -_MAX_SCALED, _MAX_SCALED)

    def _batch_statistics(self, features: Tensor) -> tuple[Tensor, Tensor]:
        variance, mean = torch.var_mean(features, 0, correction=0)
        if self.total is None:
            return mean, variance
        share = len(features) / self.total(features.new_full((), len(features)))
        overall = self.total(share * mean)
        return overall, self.total(share * (variance + (mean - overall).square()))
