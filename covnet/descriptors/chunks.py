"""Work through a batch in pieces that fit the processor's cache."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

_PIXELS_PER_THREAD = 210_000


def split(x: Tensor, maps: int = 1) -> Sequence[Tensor]:
    """Cut ``(B, ..., H, W)`` along the batch; a GPU or a compiler does best with it whole.

    ``maps`` is the number of image-sized arrays that the work holds for each image at once.
    """
    if x.device.type != "cpu" or torch.compiler.is_compiling():
        return (x,)
    budget = _PIXELS_PER_THREAD * torch.get_num_threads()
    return torch.split(x, max(1, budget // (maps * x.shape[-2] * x.shape[-1])))


def in_chunks(function: Callable[[Tensor], Tensor], x: Tensor, maps: int = 1) -> Tensor:
    """Return ``function(x)`` for a function that treats each image on its own."""
    return joined([function(chunk) for chunk in split(x, maps)])


def joined(chunks: Sequence[Tensor]) -> Tensor:
    """Join chunks along the batch, without copying a single one."""
    return chunks[0] if len(chunks) == 1 else torch.cat(list(chunks))
