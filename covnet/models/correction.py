"""The linear correction that adapts a trained head to another hospital."""

import torch
from torch import Tensor, nn


class Correction(nn.Module):
    """Maps a head's logits and its input to `slope * logits + weights @ features + intercepts`.

    A new one changes nothing.

    Args:
        features: The number of features that the head sees.
        classes: The number of classes.

    Example:
        >>> Correction(3, 2)(torch.tensor([[1.0, 2.0]]), torch.rand(1, 3))
        tensor([[1., 2.]])
    """

    slope: Tensor
    weights: Tensor
    intercepts: Tensor

    def __init__(self, features: int, classes: int) -> None:
        super().__init__()
        self.register_buffer("slope", torch.tensor(1.0))
        self.register_buffer("weights", torch.zeros(classes, features))
        self.register_buffer("intercepts", torch.zeros(classes))

    def forward(self, logits: Tensor, features: Tensor) -> Tensor:
        """Return the corrected (B, classes) logits, in float32."""
        with torch.autocast(features.device.type, enabled=False):
            return self.slope * logits + features.float() @ self.weights.T + self.intercepts

    def extend(self, later: "Correction") -> None:
        """Change this correction so that it gives what `later` makes of its results."""
        self.slope = later.slope * self.slope
        self.weights = later.slope * self.weights + later.weights
        self.intercepts = later.slope * self.intercepts + later.intercepts
