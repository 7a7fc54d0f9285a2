"""Checks on the images and options that descriptors take."""

import math
from collections.abc import Sequence

from torch import Tensor


def check_images(x: Tensor, name: str, smallest: tuple[int, int] = (1, 1)) -> None:
    """Raise unless ``x`` is a float ``(B, 1, H, W)`` tensor with ``(H, W) >= smallest``."""
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} expects a torch.Tensor, got {type(x).__name__}")
    if not x.is_floating_point():
        raise TypeError(
            f"{name} expects floating-point values in [0, 1], got {x.dtype}; "
            "divide 8-bit images by 255"
        )
    if x.ndim != 4 or x.shape[1] != 1:
        raise ValueError(f"{name} expects shape (B, 1, H, W), got {tuple(x.shape)}")
    if x.shape[0] == 0:
        raise ValueError(f"{name} expects at least one image, got an empty batch")
    if x.shape[2] < smallest[0] or x.shape[3] < smallest[1]:
        raise ValueError(
            f"{name} with these options expects images of at least "
            f"{smallest[0]}x{smallest[1]} pixels, got {x.shape[2]}x{x.shape[3]}"
        )


def check_counts(**options: int) -> None:
    """Raise unless every option is a whole number of at least 1."""
    for name, value in options.items():
        if isinstance(value, bool) or not isinstance(value, int):
            raise TypeError(f"{name} must be a whole number, got {value!r}")
        if value < 1:
            raise ValueError(f"{name} must be at least 1, got {value}")


def check_levels(levels: int) -> None:
    """Raise unless there are from 2 to 256 grey levels."""
    check_counts(levels=levels)
    if not 2 <= levels <= 256:
        raise ValueError(f"levels must be from 2 to 256, got {levels}")


def check_positive(**options: float) -> None:
    """Raise unless every option is a finite number above 0."""
    for name, value in options.items():
        if isinstance(value, bool) or not isinstance(value, (int, float)):
            raise TypeError(f"{name} must be a number, got {value!r}")
        if not 0 < value < math.inf:
            raise ValueError(f"{name} must be finite and above 0, got {value}")


def as_pair(value: int | Sequence[int], name: str) -> tuple[int, int]:
    """Read one count, or a sequence of two, as ``(rows, columns)``."""
    pair = tuple(value) if isinstance(value, (list, tuple)) else (value, value)
    if len(pair) != 2:
        raise ValueError(f"{name} must be one number or (rows, columns), got {value!r}")
    for count in pair:
        check_counts(**{name: count})
    return pair[0], pair[1]
