"""The lesions that hold no air at all. They may be collapsed lung, or fluid that passed for it."""

import cv2
import numpy as np
import torch
from torch import Tensor

from covnet.segmentation.inference.air import aerated, interior, widen

_SIDE = 128
_AIRLESS_FROM = 0.93  # This share of the way from air to soft tissue is about -30 HU.


def airless_lesions(slices: Tensor, lesions: Tensor) -> Tensor:
    """Mask the parts of lesions ``(N, H, W)`` that are evenly as dense as soft tissue.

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


def _shrunk(plane: np.ndarray) -> np.ndarray:
    return cv2.resize(plane, (_SIDE, _SIDE), interpolation=cv2.INTER_AREA)
