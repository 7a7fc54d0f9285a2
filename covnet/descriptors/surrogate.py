"""Exact values with the gradient of a smooth approximation."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from covnet.descriptors.chunks import joined, split

Form = Callable[[Tensor], Tensor]
Pullback = Callable[[Tensor, Tensor], Tensor]
"""Maps images and the gradient of their values to the gradient of the images."""


class _Surrogate(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, exact: Form, smooth: Form, pullback: Pullback | None, maps: int
    ) -> Tensor:
        ctx.save_for_backward(x)
        ctx.smooth, ctx.pullback, ctx.maps = smooth, pullback, maps
        return exact(x.detach())

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None, None, None]:
        def traced(chunk: Tensor, part: Tensor) -> Tensor:
            gradient: Tensor = torch.func.vjp(ctx.smooth, chunk)[1](part)[0]
            return gradient

        # A closed-form pullback overwrites its tensors, so it can be neither differentiated again
        # nor compiled. In those cases autograd takes its place.
        is_traced = torch.is_grad_enabled() or torch.compiler.is_compiling()
        pullback = traced if is_traced or ctx.pullback is None else ctx.pullback
        chunks = split(ctx.saved_tensors[0], ctx.maps)
        parts = upstream.split([chunk.shape[0] for chunk in chunks])
        gradients = [pullback(chunk, part) for chunk, part in zip(chunks, parts, strict=True)]
        return joined(gradients), None, None, None, None


def with_surrogate(
    exact: Form, smooth: Form, x: Tensor, pullback: Pullback | None = None, maps: int = 1
) -> Tensor:
    """Return ``exact(x)``, differentiated as if it were ``smooth(x)``.

    ``smooth`` runs only during a backward pass, a few images at a time, so a forward pass pays
    nothing for it and keeps nothing but ``x``. ``pullback`` is its derivative in closed form,
    which is several times quicker than autograd. The chunks of the backward pass are ``maps``
    times smaller than usual.
    """
    values: Tensor = _Surrogate.apply(x, exact, smooth, pullback, maps)
    return values
