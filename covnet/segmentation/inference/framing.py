"""Boxes around the lungs of a scan, and close-ups of the lungs of each slice.

A frame is ``(x, y, half_width, half_height)``, in coordinates that run from -1 to 1 across a slice.
Frames are found and applied with tensor operations alone, so that they can be exported.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

Box = tuple[slice, slice]
"""Rows and columns."""

_MARGIN = 1.12
# The tips of the lungs are not enlarged further, so that the chest around them stays in view.
_MIN_HALF_SIDE = 0.45
_STRAY_SHARE = 0.002  # This share of the mask may lie beyond each side of the frame.
_EPSILON = 1e-6


def lung_box(lungs: Tensor, margin: float = 0.04) -> Box:
    """Return the rows and columns that hold every lung of ``(..., H, W)``; all, if there is none.

    A U-Net's training slices are cropped to this box.

    Args:
        lungs: A bool mask.
        margin: Added on each side, as a share of the box's height or width.

    Example:
        >>> lungs = torch.zeros(100, 100, dtype=torch.bool)
        >>> lungs[20:70, 0:50] = True
        >>> lung_box(lungs)
        (slice(18, 72, None), slice(0, 52, None))
    """
    projection = lungs.reshape(-1, *lungs.shape[-2:]).any(0)

    def span(occupied: Tensor) -> slice:
        indices = occupied.nonzero()[:, 0].tolist() or [0, len(occupied) - 1]
        start, stop = indices[0], indices[-1] + 1
        extra = round(margin * (stop - start))
        return slice(max(start - extra, 0), min(stop + extra, len(occupied)))

    return span(projection.any(1)), span(projection.any(0))


def lung_frames(lungs: Tensor) -> Tensor:
    """Return the frames ``(N, 4)`` around lung masks ``(N, H, W)`` in [0, 1].

    An empty mask gets the whole slice.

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
    images = slices
    for centre, half_length in ((y, half_height), (x, half_width)):
        places, spacing = centre + half_length * steps, 2 * half_length / side
        images = _resample_rows(images, places, spacing, max_spacing=2 / side).transpose(2, 3)
    return images.contiguous()


def paste(maps: Tensor, frames: Tensor, shape: tuple[int, int]) -> Tensor:
    """Undo :func:`crop`: put maps ``(N, C, S, S)`` on a grid of `shape`, with 0 around them."""
    x, y, half_width, half_height = frames[:, :, None].unbind(1)
    for size, centre, half_length in ((shape[1], x, half_width), (shape[0], y, half_height)):
        places = (_pixel_centres(size, frames) - centre) / half_length
        spacing, max_spacing = 2 / (half_length * size), 2 / (_MIN_HALF_SIDE * size)
        maps = _resample_rows(maps.transpose(2, 3), places, spacing, max_spacing)
    return maps


def _span(profile: Tensor) -> tuple[Tensor, Tensor]:
    """Return the centre and half length of the stretch that holds nearly all of each profile."""
    profile = profile + _EPSILON
    stray = _STRAY_SHARE * profile.sum(1, keepdim=True)
    # Counting parts of pixels keeps a rounding error from moving the frame by a whole pixel.
    before, after = (
        (1 + (stray - amounts.cumsum(1)) / amounts).clamp(0, 1).mean(1)
        for amounts in (profile, profile.flip(1))
    )
    half_length = (_MARGIN * (1 - before - after)).clamp(_MIN_HALF_SIDE, 1.0)
    return (before - after).clamp(half_length - 1, 1 - half_length), half_length


def _pixel_centres(count: int, like: Tensor) -> Tensor:
    return (2 * torch.arange(count, dtype=like.dtype, device=like.device) + 1) / count - 1


def _resample_rows(images: Tensor, places: Tensor, spacing: Tensor, max_spacing: float) -> Tensor:
    """Interpolate rows with a triangle filter that is as wide as the coarser of the two grids.

    Args:
        images: ``(N, C, H, W)``.
        places: ``(N, M)``, where the new rows lie. Rows beyond -1 and 1 become 0.
        spacing: ``(N, 1)``, the distance between the new rows.
        max_spacing: A bound on `spacing`, which fixes how many old rows make up a new one.

    Returns:
        Float32 ``(N, C, M, W)``.
    """
    _, channels, height, width = images.shape
    reach = math.ceil(max(max_spacing * height / 2, 1))
    row_above = ((places + 1) * height / 2 - 0.5).floor().long()
    rows = row_above[..., None] + torch.arange(1 - reach, reach + 1, device=images.device)
    distances = (places[..., None] - ((2 * rows.to(places.dtype) + 1) / height - 1)).abs()
    weights = (spacing.clamp(min=2 / height)[..., None] - distances).clamp(min=0)
    weights = weights * ((rows >= 0) & (rows < height))
    weights = weights * ((places.abs() < 1) / weights.sum(2).clamp(min=_EPSILON))[..., None]

    # The rows of all images and channels form one table, from which weighted sums are drawn.
    table = images.float().reshape(-1, width).contiguous()
    first_rows = torch.arange(0, table.size(0), height, device=images.device)
    indices = first_rows.view(-1, channels, 1, 1) + rows.clamp(0, height - 1)[:, None]
    indices, weights = indices.flatten(0, 2), weights[:, None].expand_as(indices).flatten(0, 2)
    if torch.compiler.is_exporting():  # ONNX has no operator for a bag of embeddings.
        sums = (table[indices] * weights[..., None]).sum(1)
    else:
        sums = F.embedding_bag(indices, table, mode="sum", per_sample_weights=weights)
    return sums.view(-1, channels, places.size(1), width)
