"""Small tables on a device. Copying one to a GPU in every step would make the CPU wait."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor


def constant(values: Sequence[Any], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return numbers, or tuples of them, as a tensor that must not be changed."""
    if device.type == "cpu" or torch.compiler.is_compiling():
        return torch.tensor(values, dtype=dtype, device=device)
    return _copied_once(tuple(values), dtype, device)


@lru_cache(maxsize=256)
def _copied_once(values: tuple[Any, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    with torch.inference_mode(False):  # a later call may need gradients
        return torch.tensor(values, dtype=dtype, device=device)
