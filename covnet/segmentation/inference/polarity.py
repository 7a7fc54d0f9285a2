"""Whether air is dark in an image, as it is in CT, or the grey levels are inverted."""

import cv2
import numpy as np
import torch.nn.functional as F
from torch import Tensor

_SIDE = 128
_MAX_HOLE = 0.04  # of an area: a vessel in a lung is smaller, and a lung in a body is larger
_LITTLE_AREA = 0.02
_ALONE = 0.75
_CLEAR_ACROSS = 0.95
_INVERTED = -0.3


def is_inverted(slices: Tensor) -> bool:
    """Say whether axial slices ``(N, 1, H, W)`` in [0, 1] clearly show their lungs bright.

    Two signs count alike: the lungs are the innermost large areas of a slice, and they lie to
    both sides of the mediastinum.
    """
    small = F.interpolate(slices.float(), (_SIDE, _SIDE), mode="area")[:, 0]
    images = (small * 255).round().byte().cpu().numpy()
    return bool(np.median([_innermost(one) + _mediastinum(one) for one in images]) < _INVERTED)


def _mediastinum(image: np.ndarray) -> float:
    """The sign of the midline. A chest on its side has a clearer bright one that runs across."""
    down, across = _middle(image), _middle(image.T)
    return across if across > max(abs(down), _CLEAR_ACROSS) else down


def _innermost(image: np.ndarray) -> float:
    """From 1 if the innermost areas are dark, to -1 if they are bright."""
    bright = cv2.medianBlur(cv2.threshold(image, 0, 1, cv2.THRESH_OTSU)[1], 3)
    in_dark, in_bright = _solid_share(1 - bright), _solid_share(bright)
    return (in_dark - in_bright) / (in_dark + in_bright + _LITTLE_AREA)


def _solid_share(mask: np.ndarray) -> float:
    """The share of the areas that lie where lungs may, and have no large hole."""
    outlines, links = cv2.findContours(mask, cv2.RETR_CCOMP, cv2.CHAIN_APPROX_SIMPLE)
    if not outlines:
        return 0.0
    areas, parents = np.array(list(map(cv2.contourArea, outlines))), links[0, :, 3].astype(int)
    holes = np.zeros_like(areas)
    np.maximum.at(holes, parents[parents >= 0], areas[parents >= 0])
    inside = np.array([line.min() > 0 and line.max() < _SIDE - 1 for line in outlines])
    solid = areas * ((parents < 0) & inside & (holes < _MAX_HOLE * areas))
    # Lungs are two, or lie beside the midline. At their tips, the body itself has no large hole.
    if solid.max() > _ALONE * solid.sum() and _fills_midline(outlines[solid.argmax()]):
        solid[solid.argmax()] = 0
    return float(solid.sum() / mask.size)


def _fills_midline(outline: np.ndarray) -> bool:
    _, top, _, height = cv2.boundingRect(outline)
    heights = (top + height * quarter / 4 for quarter in (1, 2, 3))
    return all(cv2.pointPolygonTest(outline, (_SIDE / 2, y), False) > 0 for y in heights)


def _middle(image: np.ndarray) -> float:
    """From 1 if the midline is brighter than its sides, to -1 if it is darker."""
    bands = image[_SIDE * 9 // 32 : _SIDE * 3 // 4].reshape(-1, 16, _SIDE // 16)
    sides = bands[:, [4, 5, 10, 11]].mean()
    return float(np.clip((bands[:, 7:9].mean() - sides) / (bands.std() + 1), -1, 1))
