"""Lung masks that need no training: a fixed threshold, and fuzzy c-means."""

from collections.abc import Callable

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from covnet.segmentation.classical.clustering import cluster_centres, grey_levels, histogram
from covnet.segmentation.classical.morphology import SIDE, Mask, lungs_among, surrounding_air

GreyImage = NDArray[np.uint8]

_THRESHOLD = 150
BLANK_LEVELS = 4
"""A blank area lies within this many grey levels of black or white, since JPEG leaves ripples."""
# A middle cluster beyond this share of the way from the darkest to the brightest is soft tissue.
_SOFT_TISSUE = 0.62
_AMPLE_LUNG = 0.04  # A share of the image.
_FRAME = 2  # Pixels.
_FIELD_MARGIN = 0.04  # A share of the image's side.


def threshold_lungs(slices: Tensor) -> Tensor:
    """Mask the lungs as what is darker than grey level 150 within the body.

    Args:
        slices: ``(B, 1, H, W)`` in [0, 1], in a lung window.

    Returns:
        A bool mask of the same shape, on the same device.

    Example:
        >>> body = torch.full((1, 1, 64, 64), 0.8)
        >>> body[..., 10:54, 8:26] = body[..., 10:54, 38:56] = 0.2
        >>> threshold_lungs(body)[0, 0, 32, [16, 32, 48]]
        tensor([ True, False,  True])
    """
    return _mask_each(slices, lambda image: lungs_among(image < _THRESHOLD))


def fuzzy_lungs(slices: Tensor) -> Tensor:
    """Mask the lungs as what lies outside the brightest of three fuzzy clusters of grey.

    It takes and returns what :func:`threshold_lungs` does, but it adapts to each slice's window.
    """
    return _mask_each(slices, lambda image: fuzzy_regions(image)[1])


CLASSICAL_MASKS = {"threshold": threshold_lungs, "fuzzy": fuzzy_lungs}


def lung_field(lungs: Tensor) -> Tensor:
    """Widen ``(B, 1, H, W)`` lung masks until they neither show nor outline any disease.

    A mask misses dense lesions, and its dents then give them away. So this takes the convex hull
    with a margin, and the whole slice where there is no mask.

    Example:
        >>> lungs = torch.zeros(1, 1, 64, 64, dtype=torch.bool)
        >>> lungs[..., 10:54, 8:26] = lungs[..., 10:54, 38:56] = True
        >>> lung_field(lungs)[0, 0, 32, [2, 7, 32]]
        tensor([False,  True,  True])
    """
    fields = np.zeros(lungs.shape, np.uint8)
    margin = max(round(_FIELD_MARGIN * max(lungs.shape[2:])), 1)
    for (field,), (mask,) in zip(fields, lungs.cpu().numpy().astype(np.uint8), strict=True):
        if mask.any():
            hull = cv2.convexHull(cv2.findNonZero(mask))
            cv2.fillConvexPoly(field, hull, 1)
            cv2.polylines(field, [hull], isClosed=True, color=1, thickness=2 * margin)
        else:
            field.fill(1)
    return torch.from_numpy(fields).bool().to(lungs.device)


def outside_air(slices: Tensor) -> Tensor:
    """Mask the air around the patient in slices ``(B, 1, H, W)``."""
    return _mask_each(slices, lambda image: surrounding_air(fuzzy_regions(image)[0]))


def fuzzy_regions(image: GreyImage) -> tuple[Mask, Mask]:
    """Return the pixels of a working image that are darker than the body, and the lungs in them."""
    low, middle, high = cluster_centres(*histogram(image), k=3)

    def below(grey: float) -> tuple[Mask, Mask]:
        dark = image < grey
        return dark, lungs_among(dark)

    # The middle cluster is usually air or diseased lung. Where bone or contrast takes the
    # brightest, it is soft tissue: it then lies near the brightest, or leaves no body around lungs.
    if middle - low > _SOFT_TISSUE * (high - low):
        return below((low + middle) / 2)
    two_clusters = below((middle + high) / 2)
    if (lung_share := two_clusters[1].mean()) > _AMPLE_LUNG:
        return two_clusters
    one_cluster = below((low + middle) / 2)
    return one_cluster if one_cluster[1].mean() > max(2 * lung_share, _AMPLE_LUNG) else two_clusters


def working_image(image: GreyImage) -> tuple[GreyImage, tuple[slice, slice]]:
    """Return an image at the working size without its blank margins, and the box that was kept.

    Black padding would join cropped lungs to the air, and a white frame would pass for a body.
    """
    box = _rows_with_content(image), _rows_with_content(image.T)
    content = image[box]
    method = cv2.INTER_AREA if min(content.shape) > SIDE else cv2.INTER_LINEAR
    small = np.asarray(cv2.resize(content, (SIDE, SIDE), interpolation=method), np.uint8)
    # Figures cut from papers often keep a hairline frame.
    return np.pad(small[_FRAME:-_FRAME, _FRAME:-_FRAME], _FRAME, mode="edge"), box


def _rows_with_content(image: GreyImage) -> slice:
    """Return the rows that are left once margins of pure black or white are trimmed."""
    rows = np.flatnonzero((image.max(1) > BLANK_LEVELS) & (image.min(1) < 255 - BLANK_LEVELS))
    return slice(rows[0], rows[-1] + 1) if len(rows) else slice(None)


def _mask_each(slices: Tensor, find: Callable[[GreyImage], Mask]) -> Tensor:
    masks = np.zeros(slices.shape, np.bool_)
    # Splitting keeps a long series from being copied whole.
    images = (image for batch in slices.split(16) for image in grey_levels(batch))
    for mask, image in zip(masks, images, strict=True):
        small, box = working_image(image)
        height, width = image[box].shape
        mask[0][box] = cv2.resize(find(small) * np.uint8(255), (width, height)) > 127
    return torch.from_numpy(masks).to(slices.device)
