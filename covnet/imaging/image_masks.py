"""Masks that were saved as images, in grey, in colour or with a palette."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from covnet.imaging.drawn import Labels, drawn_labels
from covnet.imaging.images import decoded, is_deep_mode

# A palette of more colours is that of an antialiased or a dithered image, and not one of labels.
_MAX_PALETTE_LABELS = 32
_JPEG_ERROR = 24  # grey levels


def read_image_mask(path: Path) -> Labels:
    """Read (1, H, W) labels: a palette image's indices, or any other image's grey levels."""
    with decoded(path) as (image, _, lossy):
        if is_deep_mode(image):
            return drawn_labels(np.array(image, np.float32)[None], path)
        indices = np.array(image, np.int32) if image.mode == "P" else None
        colours = _premultiplied(image)
    is_grey = bool(np.ptp(colours[..., :3], axis=-1).max() <= _JPEG_ERROR)
    # White marks the region in a grey image that has black. Otherwise the corners are background.
    on_black = is_grey and (colours.min() == colours.max() or colours.max(-1).min() == 0)
    if indices is not None and not on_black and _holds_labels(indices):
        return indices[None]
    contrast = np.abs(colours - (0 if on_black else _corner_colour(colours))).max(-1)[None]
    labels = drawn_labels(contrast.astype(np.float32), path, lossy=lossy)
    if not np.array_equal(labels, contrast):
        return labels
    if indices is not None and np.array_equal(indices > 0, labels[0] > 0):
        return indices[None]
    # Red and green are equally far from black, so each exact colour is labelled by its luma.
    luma = np.array(Image.fromarray(colours[..., :3].astype(np.uint8)).convert("L"), np.int32)
    return np.where(labels > 0, luma.clip(min=1), 0).astype(np.int32)


def _holds_labels(indices: NDArray[np.int32]) -> bool:
    """Say whether a palette image has few colours, of which the first is its background."""
    is_background = int(np.count_nonzero(_corners(indices))) <= 2
    return is_background and len(np.unique(indices)) <= _MAX_PALETTE_LABELS


def _premultiplied(image: Image.Image) -> NDArray[np.int16]:
    """Return (H, W, channels) colours, in which all that is transparent is black."""
    colours = np.array(image.convert("RGBA").convert("RGBa"), np.int16)
    # The opacity is needed only for a region that was drawn in black on a transparent layer.
    needs_opacity = not colours[..., :3].any() and colours[..., 3].min() == 0
    return colours if needs_opacity else colours[..., :3]


def _corner_colour(colours: NDArray[np.int16]) -> NDArray[np.int16]:
    """Return the colour that most corners have, without JPEG's error. A tie goes to the darker."""
    corners = np.array(sorted(_corners(colours), key=np.sum))
    agreeing = (np.abs(corners - corners[:, None]).max(-1) <= _JPEG_ERROR).sum(0)
    alike = np.abs(colours - corners[agreeing.argmax()]).max(-1) <= _JPEG_ERROR
    return np.asarray(np.median(colours[alike], axis=0).round(), np.int16)


def _corners(pixels: NDArray[Any]) -> NDArray[Any]:
    return np.asarray(pixels[[0, 0, -1, -1], [0, -1, 0, -1]])
