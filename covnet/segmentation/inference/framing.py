"""Close-ups of each slice's own lungs, in tensor operations alone.

A frame is ``(x, y, half_width, half_height)``, in coordinates that run from -1 to 1 across a slice.
"""

import torch
from torch import Tensor

_MARGIN = 1.12
# The tips of the lungs are not enlarged further, so that the chest around them stays in view.
_MIN_HALF_SIDE = 0.45
_STRAY_SHARE = 0.002
_EPSILON = 1e-6


def lung_frames(lungs: Tensor) -> Tensor:
    """The frames ``(N, 4)`` around lung masks ``(N, H, W)`` in [0, 1]; the whole slice if empty.

    Example:
        >>> lungs = torch.zeros(2, 100, 100)
        >>> lungs[0, 25:75, 50:] = 1
        >>> lung_frames(lungs).round(decimals=1).abs()
        tensor([[0.4000, 0.0000, 0.6000, 0.6000],
                [0.0000, 0.0000, 1.0000, 1.0000]])
    """
    (x, half_width), (y, half_height) = _span(lungs.sum(1)), _span(lungs.sum(2))
    return torch.stack([x, y, half_width, half_height], dim=1)


def crop(slices: Tensor, frames: Tensor, side: int) -> Tensor:
    """Resample what each frame holds of slices ``(N, C, H, W)`` to a square, with antialiasing."""
    x, y, half_width, half_height = frames[:, :, None].unbind(1)
    steps = _pixel_centres(side, frames)
    rows = _filter(y + half_height * steps, 2 * half_height / side, slices.shape[2])
    columns = _filter(x + half_width * steps, 2 * half_width / side, slices.shape[3])
    return _resample(slices, rows, columns)


def paste(maps: Tensor, frames: Tensor, shape: tuple[int, int]) -> Tensor:
    """Undo :func:`crop`: put maps ``(N, C, S, S)`` on a grid of `shape`, with 0 around them."""
    x, y, half_width, half_height = frames[:, :, None].unbind(1)
    rows, columns = (
        _filter((_pixel_centres(size, frames) - centre) / half, 2 / (half * size), maps.shape[-1])
        for size, centre, half in ((shape[0], y, half_height), (shape[1], x, half_width))
    )
    return _resample(maps, rows, columns)


def _span(profile: Tensor) -> tuple[Tensor, Tensor]:
    """The centre and half length of the stretch that holds nearly all of each profile."""
    profile = profile + _EPSILON
    stray = _STRAY_SHARE * profile.sum(1, keepdim=True)
    # Counting parts of pixels keeps a rounding error from moving the frame by a whole one.
    before, after = (
        (1 + (stray - each.cumsum(1)) / each).clamp(0, 1).mean(1)
        for each in (profile, profile.flip(1))
    )
    half = (_MARGIN * (1 - before - after)).clamp(_MIN_HALF_SIDE, 1.0)
    return (before - after).clamp(half - 1, 1 - half), half


def _pixel_centres(count: int, like: Tensor) -> Tensor:
    return (2 * torch.arange(count, dtype=like.dtype, device=like.device) + 1) / count - 1


def _filter(places: Tensor, spacing: Tensor, count: int) -> Tensor:
    """The weights ``(N, 1, M, count)`` of a row of pixels at `places` ``(N, M)``; 0 beyond it."""
    distances = (places[..., None] - _pixel_centres(count, places)).abs()
    weights = (spacing.clamp(min=2 / count)[..., None] - distances).clamp(min=0)
    scale = (places.abs() < 1) / weights.sum(2).clamp(min=_EPSILON)
    return (weights * scale[..., None])[:, None]


def _resample(images: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    with torch.autocast(images.device.type, enabled=False):
        return rows @ images.float() @ columns.transpose(2, 3)
