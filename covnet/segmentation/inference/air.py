"""Where a slice holds air. A brain or a collection of fluid can have the shape of a lung."""

import torch
from torch import Tensor

# This share of the way from the darkest grey level to that of soft tissue is about -250 HU.
_AERATED_BELOW = 0.75


def tissue_level(slices: Tensor) -> Tensor:
    """Return the grey level ``(N, 1, 1, 1)`` of soft tissue in each slice, whatever its window."""
    values = slices[..., ::2, ::2].flatten(1).float()
    middle = (values.amin(1, keepdim=True) + values.amax(1, keepdim=True)) / 2
    return values.where(values >= middle, float("nan")).nanmedian(1).values.view(-1, 1, 1, 1)


def aerated(slices: Tensor, below: float = _AERATED_BELOW) -> Tensor:
    """Mask the pixels of slices ``(N, 1, H, W)`` that are clearly darker than soft tissue."""
    darkest = slices.amin((1, 2, 3), keepdim=True).float()
    return slices < darkest.lerp(tissue_level(slices), below)


def widen(maps: Tensor) -> Tensor:
    """Return the maximum of the 3×3 pixels around each pixel of ``(..., H, W)``, in its type."""
    rows = torch.cat([maps[..., :1, :], maps, maps[..., -1:, :]], dim=-2)
    rows = rows[..., :-2, :].maximum(rows[..., 1:-1, :]).maximum(rows[..., 2:, :])
    columns = torch.cat([rows[..., :1], rows, rows[..., -1:]], dim=-1)
    return columns[..., :-2].maximum(columns[..., 1:-1]).maximum(columns[..., 2:])


def interior(masks: Tensor) -> Tensor:
    """Return bool masks ``(..., H, W)`` without their outermost pixels."""
    return ~widen(~masks)
