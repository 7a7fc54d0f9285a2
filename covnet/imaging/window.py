"""From stored values to Hounsfield units (HU) and the lung window."""

import math

import torch
from torch import Tensor

# Level -500 and width 1500, as in the ready-windowed volumes of COVID-19-CT-Seg (Ma et al. 2020).
LUNG_WINDOW = (-1250, 250)
AIR = -1000

_LUNG = -500
_SOFT_TISSUE = 200
_DENSE_BONE = 2000
# Unsigned formats hold HU shifted by the scanner's usual intercept, or by half their range.
_OFFSETS = (1024, 32768)
_SAMPLE = 100_000


def lung_window(hu: Tensor) -> Tensor:
    """Map HU to float32 in [0, 1].

    Example:
        >>> lung_window(torch.tensor([-2000, -500, 250]))
        tensor([0.0000, 0.5000, 1.0000])
    """
    return _window_(hu.to(torch.float32, copy=True))


def split_hu_(values: Tensor) -> Tensor:
    """Put float32 HU into the lung window in place, and return them as whole int16 HU."""
    limits = torch.iinfo(torch.int16)
    hu = values.round_().clamp_(limits.min, limits.max).to(torch.int16)
    _window_(values)
    return hu


def hu_offset(values: Tensor) -> int | None:
    """What to subtract to get HU from values that come without a unit; None if they are not HU.

    Values as low as lung are HU as they stand. Shifted HU are known by their histogram: some
    air or lung, some soft tissue, and next to nothing denser than bone.
    """
    if values.min() <= _LUNG:
        return 0
    # An odd stride does not keep to a few columns of a slice whose width is a power of two.
    sample = values.flatten()[:: math.ceil(values.numel() / _SAMPLE) | 1]
    for offset in _OFFSETS:
        hu = sample - offset
        air, tissue, denser = (
            float(where.float().mean())
            for where in (hu <= _LUNG, hu.abs() <= _SOFT_TISSUE, hu > _DENSE_BONE)
        )
        if air >= 0.05 and tissue >= 0.05 and denser <= 0.01:
            return offset
    return None


def _window_(hu: Tensor) -> Tensor:
    low, high = LUNG_WINDOW
    return hu.clamp_(low, high).sub_(low).div_(high - low)
