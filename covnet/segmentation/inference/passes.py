"""Running a U-Net without training it."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

MIRRORS: tuple[tuple[int, ...], ...] = ((), (-1,), (-2,), (-2, -1))
"""The axes that are flipped in each view."""


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Put a module in eval mode and turn gradients off, and restore both afterwards."""
    was_training = module.training
    module.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        module.train(was_training)


def mean_of_views(unet: nn.Module, batch: Tensor, views: int) -> Tensor:
    """Return the mean probabilities of a batch as it is and in up to three mirrored views."""
    mirrored = [unet(batch.flip(axes)).flip(axes).sigmoid() for axes in MIRRORS[:views]]
    return torch.stack(mirrored).mean(0)
