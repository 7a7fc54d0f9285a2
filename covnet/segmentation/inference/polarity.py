"""Whether air is dark in an image, as it is in CT, or the grey levels are inverted."""

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from covnet.segmentation.classical.masks import BLANK_LEVELS

_SIDE = 128
# A vessel is a smaller share of its lung than this, and a lung is a larger share of its body.
_MAX_HOLE = 0.04
_LITTLE_AREA = 0.02  # Areas far below this share of the image give no sign.
_ALONE = 0.75  # An area with this share of all solid areas is a body, and not one of two lungs.
_CLEAR_ACROSS = 0.95  # A midline across the image counts only if it is this clear.
_INVERTED = -0.3  # The sum of the two signs is below this in an inverted image.
_ONE_LUNG_ASPECT = 0.75  # An image that is narrower than this, over its height, may be one lung.


def is_inverted(slices: Tensor) -> bool:
    """Say whether axial slices ``(N, 1, H, W)`` in [0, 1] clearly show their lungs bright.

    Two signs count alike: the lungs are the innermost large areas of a slice, and they lie to
    both sides of the mediastinum. The second does not hold for a crop to one lung.
    """
    small = F.interpolate(slices.float(), (_SIDE, _SIDE), mode="area")[:, 0]
    images = (small * 255).round().byte().cpu().numpy()
    has_two_lungs = slices.size(3) >= _ONE_LUNG_ASPECT * slices.size(2)
    signs = [_innermost(image) + has_two_lungs * _mediastinum(image) for image in images]
    return bool(np.median(signs) < _INVERTED)


def is_cut_out(slices: Tensor) -> bool:
    """Say whether slices ``(N, 1, H, W)`` look like lungs on a black background.

    Such lungs are brighter than what lies around them, as inverted ones are. But they are dark
    with a few bright vessels, so their mean lies above their median, and not below it.
    """
    border = torch.cat([slices[..., [0, -1], :].flatten(), slices[..., [0, -1]].flatten()])
    black = BLANK_LEVELS / 255
    content = slices[slices > black]
    return bool(border.median() <= black and len(content) and content.mean() > content.median())


def _mediastinum(image: np.ndarray) -> float:
    """Return `_middle`, or that of the transposed image if the chest clearly lies on its side."""
    down, across = _middle(image), _middle(image.T)
    return across if across > max(abs(down), _CLEAR_ACROSS) else down


def _innermost(image: np.ndarray) -> float:
    """Return from 1 if the innermost areas are dark, to -1 if they are bright."""
    bright = cv2.medianBlur(cv2.threshold(image, 0, 1, cv2.THRESH_OTSU)[1], 3)
    in_dark, in_bright = _solid_share(1 - bright), _solid_share(bright)
    return (in_dark - in_bright) / (in_dark + in_bright + _LITTLE_AREA)


def _solid_share(mask: np.ndarray) -> float:
    """Return the image's share of areas that have no large hole and do not touch its edge."""
    outlines, links = cv2.findContours(mask, cv2.RETR_CCOMP, cv2.CHAIN_APPROX_SIMPLE)
    if not outlines:
        return 0.0
    areas, parents = np.array(list(map(cv2.contourArea, outlines))), links[0, :, 3].astype(int)
    holes = np.zeros_like(areas)
    np.maximum.at(holes, parents[parents >= 0], areas[parents >= 0])
    inside = np.array([line.min() > 0 and line.max() < _SIDE - 1 for line in outlines])
    solid = areas * ((parents < 0) & inside & (holes < _MAX_HOLE * areas))
    # Near the lungs' tips, the body has no large hole either. Unlike a lung, it fills the midline.
    if solid.max() > _ALONE * solid.sum() and _fills_midline(outlines[solid.argmax()]):
        solid[solid.argmax()] = 0
    return float(solid.sum() / mask.size)


def _fills_midline(outline: np.ndarray) -> bool:
    _, top, _, height = cv2.boundingRect(outline)
    heights = (top + height * quarter / 4 for quarter in (1, 2, 3))
    return all(cv2.pointPolygonTest(outline, (_SIDE / 2, y), False) > 0 for y in heights)


def _middle(image: np.ndarray) -> float:
    """Return from 1 if the midline is brighter than its sides, to -1 if it is darker."""
    bands = image[_SIDE * 9 // 32 : _SIDE * 3 // 4].reshape(-1, 16, _SIDE // 16)
    sides = bands[:, [4, 5, 10, 11]].mean()
    return float(np.clip((bands[:, 7:9].mean() - sides) / (bands.std() + 1), -1, 1))
