"""From stored values to Hounsfield units (HU) and the lung window."""

import math
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from covnet.imaging.refusal import UnreadableError

# Level -500 and width 1500. Trained models depend on it, so it is not a setting.
LUNG_WINDOW = (-1250, 250)
# The foot of the CT scale. Anything lower is a scanner's padding around its field of view.
AIR = -1024

_LUNG = -500
_SOFT_TISSUE = 200
_DENSE_BONE = 2000
# Unsigned formats hold HU shifted by the usual intercept, or by half their range.
_OFFSETS = (0, 1024, 32768)
_SAMPLE = 100_000


def lung_window(hu: Tensor) -> Tensor:
    """Map HU to float32 in [0, 1], as the readers do. Padding below -1024 HU counts as air.

    Example:
        >>> lung_window(torch.tensor([-3024, -1024, -500, 250]))
        tensor([0.1507, 0.1507, 0.5000, 1.0000])
    """
    return _window_(hu.to(torch.float32, copy=True))


def window_hu_(values: Tensor) -> Tensor:
    """Put float32 HU into the lung window in place, and return them as whole int16 HU."""
    hu = values.round_().clamp_(AIR, torch.iinfo(torch.int16).max).to(torch.int16)
    _window_(values)
    return hu


def window_unitless_(values: Tensor, path: Path, whites: Sequence[int] = (1, 255)) -> Tensor | None:
    """Bring float32 values that come without a unit into [0, 1], in place.

    Args:
        values: HU, shifted HU, or grey levels that are windowed already.
        path: Where they came from, for messages.
        whites: What white may be among grey levels; the first that holds them all is taken.

    Returns:
        Their int16 HU, or None for grey levels.
    """
    low, high = map(float, values.aminmax())
    if not math.isfinite(high - low):
        raise UnreadableError(path, "Some of its values are NaN or infinite. Export it again.")
    if (offset := _hu_offset(values)) is not None:
        return window_hu_(values.sub_(offset))
    for white in whites:
        if low >= 0 and high <= white:
            values.div_(white)
            return None
    raise UnreadableError(
        path,
        f"Its values, {low:g} to {high:g}, are neither a chest CT's Hounsfield units nor grey "
        "levels. Export CT in HU, or as 0 to 255 in a lung window.",
    )


def _hu_offset(values: Tensor) -> int | None:
    """What to subtract to get a chest's HU: some air, some soft tissue, little beyond bone."""
    # An odd stride does not keep to a few columns of a slice whose width is a power of two.
    sample = values.flatten()[:: math.ceil(values.numel() / _SAMPLE) | 1]
    for offset in _OFFSETS:
        hu = sample - offset
        air, tissue = (hu >= AIR) & (hu <= _LUNG), hu.abs() <= _SOFT_TISSUE
        if min(_share(air), _share(tissue)) >= 0.05 and _share(hu > _DENSE_BONE) <= 0.01:
            return offset
    # Grey levels are never this far below zero, so these are HU of something other than a chest.
    return 0 if _share(sample <= _LUNG) >= 0.01 else None


def _share(where: Tensor) -> float:
    return int(where.sum()) / where.numel()


def _window_(hu: Tensor) -> Tensor:
    low, high = LUNG_WINDOW
    return hu.clamp_(AIR, high).sub_(low).div_(high - low)
