"""Exact values with the gradient of a smooth stand-in."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from covnet.descriptors.chunks import split

Form = Callable[[Tensor], Tensor]


class _Surrogate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, exact: Form, smooth: Form) -> Tensor:
        ctx.save_for_backward(x)
        ctx.smooth = smooth
        return exact(x.detach())

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        chunks = split(ctx.saved_tensors[0])
        parts = upstream.split([chunk.shape[0] for chunk in chunks])
        gradients = [
            torch.func.vjp(ctx.smooth, chunk)[1](part)[0]
            for chunk, part in zip(chunks, parts, strict=True)
        ]
        return torch.cat(gradients), None, None


def with_surrogate(exact: Form, smooth: Form, x: Tensor) -> Tensor:
    """Return ``exact(x)``, differentiated as if it were ``smooth(x)``.

    ``smooth`` runs only during a backward pass, a few pictures at a time, so a forward pass pays
    nothing for it and keeps nothing but ``x``.
    """
    values: Tensor = _Surrogate.apply(x, exact, smooth)
    return values
