"""Where a slice holds air. A brain or a collection of fluid can have the shape of a lung."""

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from scipy import ndimage
from torch import Tensor

from covnet.segmentation.measuring.grading import midline

_DOME = 0.04  # of the lungs' height: about a centimetre
_MIN_AERATED = 0.05  # of a lung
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
    """Return the maximum around each pixel of ``(..., H, W)``, as float32."""
    return F.max_pool2d(maps.float(), 3, stride=1, padding=1)


def interior(masks: Tensor) -> Tensor:
    """Take the outermost pixels off bool masks ``(..., H, W)``. They may lie in the air outside."""
    return widen(~masks) == 0


def airless(lungs: Tensor, air: Tensor) -> Tensor:
    """Return the connected parts of a mask ``(N, H, W)``, and any side, with next to no `air`."""
    marked, held = lungs.numpy(), (interior(lungs) & air).numpy()

    def empty(labels: np.ndarray) -> np.ndarray:
        sizes, own = (np.bincount(labels[m], minlength=labels.max() + 1) for m in (marked, held))
        return np.asarray((own < _MIN_AERATED * sizes)[labels])

    found = empty(ndimage.label(marked)[0])
    # A side that is full of fluid can touch the other lung.
    sides = np.arange(lungs.size(2)) >= midline(lungs & ~torch.from_numpy(found))
    marked, held = marked & ~found, held & ~found
    return torch.from_numpy(found | empty(np.broadcast_to(sides.astype(int), marked.shape)))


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
