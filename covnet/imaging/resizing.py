"""Antialiased bilinear resizing with a deterministic gradient."""

from typing import Any, cast

import torch
from torch import Tensor
from torch.nn import functional


def resize(x: Tensor, size: tuple[int, int]) -> Tensor:
    """Resize as `interpolate(mode="bilinear", antialias=True)` does, in at least float32.

    Args:
        x: A batch of shape (N, C, H, W).
        size: The new height and width.

    Returns:
        The resized batch, or `x` itself if it has that size already.

    Example:
        >>> resize(torch.rand(2, 1, 50, 40), (16, 16)).shape
        torch.Size([2, 1, 16, 16])
    """
    if x.shape[-2:] == tuple(size):
        return x
    if torch.compiler.is_exporting():  # runtimes disagree about antialiasing
        rows, columns = (_weights(*axis).to(x) for axis in zip(x.shape[-2:], size, strict=True))
        return rows @ x @ columns.T
    return cast(Tensor, _Resize.apply(x.to(torch.promote_types(x.dtype, torch.float32)), size))


class _Resize(torch.autograd.Function):
    """Torch's kernel forwards, and two matrix products in place of its atomic adds backwards."""

    @staticmethod
    def forward(x: Tensor, size: tuple[int, int]) -> Tensor:
        return functional.interpolate(x, size, mode="bilinear", antialias=True)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.size = inputs[0].shape[-2:]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        rows = _weights(ctx.size[0], grad.shape[-2]).to(grad)
        columns = _weights(ctx.size[1], grad.shape[-1]).to(grad)
        with torch.autocast(grad.device.type, enabled=False):
            return rows.T @ grad @ columns, None


def _weights(old: int, new: int) -> Tensor:
    """The (new, old) matrix of a triangle filter that widens as the axis shrinks."""
    scale = old / new
    centres = (torch.arange(new, dtype=torch.float64) + 0.5) * scale
    distances = torch.arange(old, dtype=torch.float64) + 0.5 - centres[:, None]
    weights = (1 - distances.abs() / max(scale, 1)).clamp(min=0)
    return weights / weights.sum(1, keepdim=True)
