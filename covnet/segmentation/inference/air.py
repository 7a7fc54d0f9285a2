"""Where a slice holds air. A brain or a collection of fluid can have the shape of a lung."""

import cv2
import numpy as np
import torch
from torch import Tensor

_DOME = 0.04  # of the lungs' height: about a centimetre
# From the darkest grey level to that of soft tissue: about -250 HU.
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


def drop_domes(lungs: Tensor, lesions: Tensor, air: Tensor) -> None:
    """Unmark, in place, the haze where a slice cuts partly through the diaphragm.

    It is a lesion that mostly has clear lung above it, and neither lung nor air below.

    Args:
        lungs: Bool ``(N, H, W)``, head first.
        lesions: Likewise.
        air: Bool ``(N, h, w)``, of any size.
    """
    reach = max(round(_DOME * int(lungs.flatten(1).any(1).sum())), 1)
    (_, height, width), (_, rows, columns) = lungs.shape, air.shape
    found = []
    for at in range(reach, len(lungs) - reach):
        if (marked := lesions[at].cpu().numpy()).any():
            y, x = np.divmod(np.flatnonzero(marked), width)
            above, ill, below = (
                plane.cpu().numpy()[y, x]
                for plane in (lungs[at - reach], lesions[at - reach], lungs[at + reach])
            )
            is_air = air[at + reach].numpy()[y * rows // height, x * columns // width]
            _, labels = cv2.connectedComponents(marked.astype(np.uint8), connectivity=4)
            parts = labels[y, x].astype(int)
            is_hazy = above & ~ill & ~below & ~is_air
            is_dome = (2 * np.bincount(parts, is_hazy) >= np.bincount(parts))[parts]
            found.append((at, y[is_dome], x[is_dome]))
    for at, y, x in found:
        lesions[at, y, x] = False
