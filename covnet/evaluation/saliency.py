"""An image of an explanation."""

import base64
import io

import cv2
import numpy as np
from PIL import Image

from covnet.inference.saliency import Explanation
from covnet.segmentation.measuring.drawing import contact_sheet

_SIDE = 224
_CAPTION = 22
_OPACITY = 0.6


def draw(explanation: Explanation, title: str = "slice") -> Image.Image:
    """Draw the slice, and beside it each branch's map under the branch's name and share."""
    grey = _enlarged(explanation.image.numpy())[..., None].repeat(3, 2)
    tiles = [_captioned(grey, title)]
    for key, values in explanation.maps.items():
        heat = _enlarged(values.numpy())
        colours = cv2.applyColorMap(heat, cv2.COLORMAP_INFERNO)[..., ::-1]
        tile = ((1 - _OPACITY) * grey + _OPACITY * colours).astype(np.uint8)
        share = explanation.shares[key]
        tiles.append(
            _captioned(tile, f"{key}: {abs(share):.0%} {'against' if share < 0 else 'for'}")
        )
    return Image.fromarray(contact_sheet(tiles))


def as_jpeg(image: Image.Image) -> str:
    """Return an image as a base64 JPEG, for a page."""
    jpeg = io.BytesIO()
    image.save(jpeg, "JPEG", quality=85)
    return base64.b64encode(jpeg.getvalue()).decode()


def _enlarged(values: np.ndarray) -> np.ndarray:
    side = max(_SIDE, len(values))
    return np.asarray(cv2.resize(values, (side, side)).clip(0, 1) * 255).round().astype(np.uint8)


def _captioned(tile: np.ndarray, text: str) -> np.ndarray:
    tile = np.pad(tile, ((_CAPTION, 0), (0, 0), (0, 0)))
    cv2.putText(tile, text, (4, 16), cv2.FONT_HERSHEY_SIMPLEX, 0.5, (255, 255, 255), 1, cv2.LINE_AA)
    return tile
