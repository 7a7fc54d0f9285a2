"""Work through a batch in pieces that fit the processor's cache."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

_PIXELS_PER_THREAD = 110_000


def split(x: Tensor) -> Sequence[Tensor]:
    """Cut ``(B, ..., H, W)`` along the batch; a GPU or a compiler does best with it whole."""
    if x.device.type != "cpu" or torch.compiler.is_compiling():
        return (x,)
    budget = _PIXELS_PER_THREAD * torch.get_num_threads()
    return x.split(max(1, budget // (x.shape[-2] * x.shape[-1])))


def in_chunks(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Return ``function(x)`` for a function that treats each picture on its own."""
    return torch.cat([function(chunk) for chunk in split(x)])
