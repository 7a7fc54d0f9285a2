"""Which connected parts of a 3D mask belong to the chest. The U-Net sees each slice alone."""

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import ndimage
from torch import Tensor

from covnet.segmentation.inference.air import interior

_MIN_SHARE_OF_LARGEST = 0.05
_MIN_AERATED_SHARE = 0.05


def small_parts(mask: Tensor) -> Tensor:
    """Return the connected parts of a mask ``(N, H, W)`` that are small beside its largest."""
    labels, sizes = _parts(mask)
    return mask & torch.from_numpy(~_is_large(sizes)[labels])


def parts_in_chest(mask: Tensor, air: Tensor) -> Tensor:
    """Return the large parts of a mask ``(N, H, W)`` that share a slice with an aerated part.

    So a lung without any air is kept beside the other lung, while a brain is dropped.

    Args:
        mask: What the U-Net marks, as bools on the CPU.
        air: Where the same slices hold air.

    Example:
        >>> mask = torch.zeros(3, 8, 16, dtype=torch.bool)
        >>> mask[0, :, :6] = mask[2, :, :6] = mask[2, :, 10:] = True
        >>> air = torch.zeros_like(mask)
        >>> air[2, :, :6] = True
        >>> parts_in_chest(mask, air).sum((1, 2))
        tensor([ 0,  0, 96])
    """
    labels, sizes = _parts(mask)
    air_sizes = np.bincount(labels[(interior(mask) & air).numpy()], minlength=len(sizes))
    is_large = _is_large(sizes)
    is_aerated_lung = is_large & (air_sizes >= _MIN_AERATED_SHARE * sizes)
    chest_slices = is_aerated_lung[labels].any((1, 2))
    is_in_chest = np.zeros_like(is_large)
    is_in_chest[labels[chest_slices]] = True
    return torch.from_numpy((is_large & is_in_chest)[labels])


def _parts(mask: Tensor) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Return each voxel's label, and each label's size. The background's size is given as 0."""
    labels, _ = ndimage.label(mask.numpy(), output=np.intp)
    return labels, np.bincount(labels[mask.numpy()], minlength=1)


def _is_large(sizes: NDArray[np.intp]) -> NDArray[np.bool_]:
    return np.asarray((sizes > 0) & (sizes >= _MIN_SHARE_OF_LARGEST * sizes.max()))
