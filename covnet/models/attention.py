"""Attention for inference in bfloat16 on a CPU, where torch's fused kernel can be slow."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

from covnet.process.cpu import has_flag

# The table of scores grows with the square of the tokens. The fused kernel never holds all of it.
_MAX_TOKENS = 600


def attention_by_products(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Return softmax(QKᵀ / √d) V for tensors of shape (..., tokens, d).

    The keys are centred first. That leaves the softmax as it is, and makes the scores small enough
    for bfloat16 to hold them precisely.
    """
    centred = key - key.mean(-2, keepdim=True)
    scores: Tensor = (query * query.size(-1) ** -0.5) @ centred.mT
    return scores.softmax(-1) @ value


class _ByProducts(TorchFunctionMode):
    """Replaces torch's attention wherever it has no mask, dropout or other option."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if func is scaled_dot_product_attention and len(args) == 3:
            has_options = any(isinstance(value, Tensor) or value for value in kwargs.values())
            if not has_options and args[1].size(-2) <= _MAX_TOKENS:
                return attention_by_products(*args)
        return func(*args, **kwargs)


def fastest_attention(device: torch.device) -> AbstractContextManager[Any]:
    """Return a context in which a model's attention takes the faster of two equivalent forms.

    The fused kernel uses a CPU's bfloat16 instructions only if the CPU has AMX. Plain matrix
    products use them on the others too, and then take less than half of the time.
    """
    if torch.compiler.is_compiling() or torch.is_grad_enabled() or device.type != "cpu":
        return nullcontext()
    is_faster = torch.is_autocast_enabled("cpu") and not has_flag("amx_bf16")
    return _ByProducts() if is_faster else nullcontext()
