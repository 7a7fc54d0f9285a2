"""Small tables on a device. Making one on a GPU in every step would make the CPU wait."""

from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor


def made_once(make: Callable[..., Tensor], *arguments: Hashable, device: torch.device) -> Tensor:
    """Return ``make(*arguments, device)``, which a GPU keeps. It must not be changed."""
    if device.type == "cpu" or torch.compiler.is_compiling():
        return make(*arguments, device)
    return _kept(make, *arguments, device)


def constant(values: Sequence[Any], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return numbers, or tuples of them, as a tensor that must not be changed."""
    return made_once(_tensor, tuple(values), dtype, device=device)


def _tensor(values: tuple[Any, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.tensor(values, dtype=dtype, device=device)


@lru_cache(maxsize=256)
def _kept(make: Callable[..., Tensor], *arguments: Hashable) -> Tensor:
    with torch.inference_mode(False):  # a later call may need gradients
        return make(*arguments)
