"""An image of a scan's masks."""

import math

import cv2
import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from covnet.segmentation.classical.clustering import grey_levels
from covnet.segmentation.classical.morphology import boundary

_MAX_TILES = 12
_COLUMNS = 4
_MIN_SIDE = 256
# Blue and orange stay apart in every common kind of colour blindness.
_LUNG_COLOUR = (0, 160, 255)
_LESION_COLOUR = (255, 110, 0)
_TINT = 0.35


def overlay(slices: Tensor, lungs: Tensor, lesions: Tensor) -> NDArray[np.uint8]:
    """Draw one scan with its lungs outlined in blue and its lesions tinted orange.

    A volume becomes a sheet of at most 12 slices, numbered from 0. Its slices with lung are cut
    into equal stretches, and each shows the one with the most lesion. Slices under 256 pixels are
    enlarged by a whole factor.

    Args:
        slices: ``(N, 1, H, W)`` in [0, 1].
        lungs: Bool ``(N, H, W)``.
        lesions: Bool ``(N, H, W)``.

    Returns:
        An RGB image ``(height, width, 3)``.
    """
    lung_masks, lesion_masks = lungs.cpu().numpy(), lesions.cpu().numpy()
    with_lung = np.flatnonzero(lung_masks.any((1, 2)))
    candidates = with_lung if len(with_lung) else np.arange(len(slices))
    lesion_areas = np.array([np.count_nonzero(plane) for plane in lesion_masks])
    tiles = []
    for stretch in np.array_split(candidates, min(len(candidates), _MAX_TILES)):
        index = int(stretch[lesion_areas[stretch].argmax()])
        tile = _tile(
            grey_levels(slices[index : index + 1])[0], lung_masks[index], lesion_masks[index]
        )
        if len(slices) > 1:
            cv2.putText(tile, str(index), (4, 16), cv2.FONT_HERSHEY_SIMPLEX, 0.5, (255, 255, 0))
        tiles.append(tile)
    return contact_sheet(tiles)


def contact_sheet(tiles: list[NDArray[np.uint8]]) -> NDArray[np.uint8]:
    """Lay images of one size out in rows of four."""
    columns = min(len(tiles), _COLUMNS)
    tiles = tiles + [np.zeros_like(tiles[0])] * (-len(tiles) % columns)
    return np.vstack([np.hstack(tiles[i : i + columns]) for i in range(0, len(tiles), columns)])


def _tile(
    image: NDArray[np.uint8], lungs: NDArray[np.bool_], lesions: NDArray[np.bool_]
) -> NDArray[np.uint8]:
    factor = math.ceil(_MIN_SIDE / max(image.shape))
    lungs, lesions = (mask.repeat(factor, 0).repeat(factor, 1) for mask in (lungs, lesions))
    tile = np.dstack([image.repeat(factor, 0).repeat(factor, 1)] * 3)
    tile[lesions] = (1 - _TINT) * tile[lesions] + _TINT * np.array(_LESION_COLOUR)
    tile[boundary(lesions)] = _LESION_COLOUR
    tile[boundary(lungs)] = _LUNG_COLOUR
    return tile
