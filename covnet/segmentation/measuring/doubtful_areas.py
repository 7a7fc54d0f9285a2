"""The areas about which the U-Net is often wrong: lesions without air, and air without vessels."""

import cv2
import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from covnet.segmentation.inference.air import aerated, interior, widen

_SIDE = 128
_AIRLESS_FROM = 0.93  # This share of the way from air to soft tissue is about -30 HU.


def airless_lesions(slices: Tensor, lesions: Tensor) -> Tensor:
    """Mask the parts of lesions ``(N, H, W)`` that are evenly as dense as soft tissue.

    They may be collapsed lung, or fluid that passed for it.

    Args:
        slices: ``(N, 1, H, W)`` in [0, 1], on the CPU.
        lesions: Bool ``(N, H, W)``.
    """
    lesion_planes, airless = lesions.numpy(), np.zeros(lesions.shape, np.bool_)
    for index in np.flatnonzero(lesion_planes.any((1, 2))):
        # Noise would break a collection into pieces. A median filter leaves its edge in place.
        grey = torch.from_numpy(cv2.medianBlur(_shrunk(slices[index, 0].float().numpy()), 3))
        is_lesion = torch.from_numpy(_shrunk(lesion_planes[index] * np.uint8(255)) > 127)
        core = interior(is_lesion & ~aerated(grey[None, None], _AIRLESS_FROM)[0, 0])
        if core.any():
            # The first widening restores the outermost pixels. The second adds the blurred edge.
            collection = widen(widen(core)).numpy().view(np.uint8)
            height, width = lesions.shape[1:]
            enlarged = cv2.resize(
                collection, (width, height), interpolation=cv2.INTER_NEAREST_EXACT
            )
            airless[index] = lesion_planes[index] & (enlarged > 0)
    return torch.from_numpy(airless)


def air_beside_lungs(slices: Tensor, lungs: Tensor) -> float:
    """Return the gas within the body that touches the lungs in 3D, as a share of their volume.

    It may be bullae or a pneumothorax.

    Args:
        slices: ``(N, 1, H, W)`` in [0, 1], on the CPU.
        lungs: Bool ``(N, H, W)``, which mark something.
    """
    # Every few pixels are enough to compare two large volumes.
    step = max(min(lungs.shape[1:]) // _SIDE, 1)
    small_lungs = lungs[:, ::step, ::step].contiguous()
    gas = aerated(slices[..., ::step, ::step].contiguous())[:, 0].numpy()
    for plane in gas:
        # A frame of gas joins all the air around the patient, so that one fill removes it.
        framed = np.pad(plane, 1, constant_values=True).view(np.uint8)
        cv2.floodFill(framed, None, (0, 0), (0,))
        plane[:] = framed[1:-1, 1:-1]
    # Slivers of gas lie all along the edge of the mask. An opening removes them.
    pockets = widen(interior(torch.from_numpy(gas) & ~small_lungs)).numpy()
    labels, _ = ndimage.label(pockets | small_lungs.numpy())
    joins_lungs = np.isin(labels[pockets], labels[small_lungs.numpy()])
    return float(joins_lungs.sum() / max(int(small_lungs.sum()), 1))


def _shrunk(plane: np.ndarray) -> np.ndarray:
    return cv2.resize(plane, (_SIDE, _SIDE), interpolation=cv2.INTER_AREA)
