"""Keeping a GPU from rounding float32 to TF32, as cuDNN's convolutions do by default."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import backends

_Switch = tuple[Callable[[], Any], Callable[[Any], None], Any]
"""How a setting is read, how it is written, and its value for full precision."""


def _attribute(owner: object, name: str, full: object) -> _Switch:
    return partial(getattr, owner, name), partial(setattr, owner, name), full


# torch 2.9 added a second set of switches. Those of the first write to them, so they come first.
_SWITCHES: list[_Switch] = [
    _attribute(backends.cudnn, "allow_tf32", False),
    (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision, "highest"),
    *(
        _attribute(getattr(backend, operation), "fp32_precision", "ieee")
        for backend, operation in (
            (backends.cudnn, "conv"),
            (backends.cudnn, "rnn"),
            (backends.cuda, "matmul"),
            (backends.mkldnn, "matmul"),
        )
        if hasattr(backends, "fp32_precision")
    ),
]


@contextmanager
def without_tf32() -> Iterator[None]:
    """Compute float32 in full, and then restore the caller's settings. Autocast still applies.

    >>> with without_tf32():
    ...     torch.backends.cudnn.allow_tf32
    False
    """
    found = []
    for read, write, full in _SWITCHES:
        # torch refuses to read a switch of the first set that the second contradicts.
        with suppress(RuntimeError):
            found.append((write, read(), full))
    try:
        for write, _, full in found:
            write(full)
        yield
    finally:
        for write, before, _ in found:
            write(before)
