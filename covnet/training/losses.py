"""A classifier's loss. Each maps (B, classes) logits and (B,) labels to a loss for each slice."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from covnet import registry
from covnet.errors import CovnetError


@dataclass(frozen=True)
class Loss:
    """What training minimises. `model.balance` weighs the classes in any loss.

    Args:
        name: cross_entropy, focal, or one that you have registered.
        label_smoothing: The share of each target that is spread over all classes.
        gamma: focal: how strongly slices that are already right are discounted.
        options: Keyword arguments of your own loss.
    """

    name: str = "cross_entropy"
    label_smoothing: float = 0.0
    gamma: float = 2.0
    options: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not 0 <= self.label_smoothing < 1 or self.gamma < 0:
            raise CovnetError("model.loss needs label_smoothing in [0, 1), and gamma of 0 or more.")

    def build(self, classes: int) -> nn.Module:
        """Return the loss, if it gives a value for each slice."""
        offered = vars(self) | {"classes": classes, "reduction": "none"}
        loss: nn.Module = registry.build("loss", self.name, offered=offered, **self.options)
        if loss(torch.zeros(2, classes), torch.arange(2)).shape != (2,):
            raise CovnetError(
                f"The loss {self.name!r} must return a value for each slice, of shape (B,). covnet "
                "weighs the classes and takes the mean."
            )
        return loss


class CrossEntropy(nn.Module):
    """The cross-entropy."""

    def __init__(self, label_smoothing: float = 0.0) -> None:
        super().__init__()
        self.label_smoothing = label_smoothing

    def forward(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Return (B,) losses."""
        # Targets as probabilities avoid NLLLoss, which deterministic CUDA may refuse.
        targets = nn.functional.one_hot(labels, logits.size(1)).float()
        return nn.functional.cross_entropy(
            logits, targets, reduction="none", label_smoothing=self.label_smoothing
        )


class Focal(CrossEntropy):
    """The cross-entropy times (1 - p) ** gamma, where p is that of the true class (Lin 2017)."""

    def __init__(self, gamma: float = 2.0, label_smoothing: float = 0.0) -> None:
        super().__init__(label_smoothing)
        self.gamma = gamma

    def forward(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Return (B,) losses."""
        wrong = 1 - nn.functional.one_hot(labels, logits.size(1))
        # The floor keeps the gradient finite for a gamma under 1.
        miss = (logits.softmax(1) * wrong).sum(1).clamp_min(1e-12)
        return miss**self.gamma * super().forward(logits, labels)


registry.add_built_in("loss", cross_entropy=CrossEntropy, focal=Focal)
