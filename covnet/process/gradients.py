"""Letting the backward pass reach parameters that the forward pass has not used."""

from typing import Any

import torch
from torch import Tensor, nn


class _Reach(torch.autograd.Function):
    @staticmethod
    def forward(output: Tensor, *parameters: Tensor) -> Tensor:
        return output.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        ctx.parameters = len(inputs) - 1

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return gradient, *[None] * ctx.parameters


def reaching_all(module: nn.Module, output: Tensor) -> Tensor:
    """Return a module's output such that, under DDP, backward visits all of its parameters.

    DDP waits for a visit to each parameter, and fails if one is left out. timm's EfficientNet and
    MobileNet keep the blocks after the last wanted stage, and a user's extractor may skip layers
    too. Removing or freezing them would make stored weights and optimiser states unfit. No
    gradient changes: an unused parameter still gets none.
    """
    is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    if not (is_distributed and module.training and torch.is_grad_enabled()):
        return output
    trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
    reached: Tensor = _Reach.apply(output, *trained) if trained else output
    return reached
