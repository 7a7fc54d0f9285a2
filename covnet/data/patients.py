"""Infer which slices belong to one patient, from file order and picture likeness."""

from collections.abc import Sequence

import cv2
import numpy as np
from numpy.typing import NDArray

_SIDE = 64
SIGNATURE_BYTES = _SIDE * _SIDE + 8


def signature(picture: NDArray[np.float32]) -> NDArray[np.uint8]:
    """Reduce an ``(H, W)`` picture in [0, 1] to ``SIGNATURE_BYTES`` bytes."""
    small = cv2.resize(picture, (_SIDE, _SIDE), interpolation=cv2.INTER_AREA)
    grey = np.rint(255 * np.clip(small, 0, 1)).astype(np.uint8)
    return np.concatenate([grey.ravel(), np.array(picture.shape, "<u4").view(np.uint8)])


def infer_patients(signatures: NDArray[np.uint8], folders: Sequence[str]) -> NDArray[np.int64]:
    """Return a group for each slice, numbered by first appearance."""
    groups = np.zeros(len(signatures), dtype=np.int64)
    for row in range(1, len(signatures)):
        pair = signatures[row - 1 : row + 1, :-8].astype(np.float32)
        pair -= pair.mean(axis=1, keepdims=True)
        alike = pair[0] @ pair[1] > 0.8 * np.linalg.norm(pair, axis=1).prod()
        groups[row] = groups[row - 1] + (not (alike and folders[row] == folders[row - 1]))
    return groups
