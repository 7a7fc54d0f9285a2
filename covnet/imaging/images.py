"""Single slices as PNG, JPEG, TIFF and the like."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps, TiffImagePlugin, UnidentifiedImageError
from torch import Tensor

from covnet.imaging.options import ReadOptions
from covnet.imaging.refusal import MAX_PIXELS, UnreadableError, check_size
from covnet.imaging.scan import Scan, scan_of
from covnet.imaging.units import Units, image_units_

_FORMATS = ("PNG", "JPEG", "TIFF", "BMP", "WEBP", "GIF", "PPM", "JPEG2000")
_DEEP_MODES = ("I", "F")
# What takes an upright image back to its stored layout, by EXIF orientation.
_TO_STORED = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_90,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_270,
}


@dataclass(frozen=True)
class ImageGrid:
    """The layout of an image with an EXIF orientation."""

    orientation: int
    suffix: str = ".png"

    def save(self, mask: NDArray[np.uint8], path: Path) -> None:
        """Store the mask as its image is, so both agree whether or not a viewer heeds EXIF."""
        image = Image.fromarray(mask[0] * 255)
        if self.orientation in _TO_STORED:
            exif = Image.Exif()
            exif[ExifTags.Base.Orientation] = self.orientation
            image.transpose(_TO_STORED[self.orientation]).save(path, exif=exif)
        else:
            image.save(path)


def image_format(path: Path) -> str:
    """Name how a readable image is stored, such as `PNG RGBA`, whatever its suffix says."""
    with Image.open(path, formats=_FORMATS) as image:
        return f"{image.format} {image.mode}"


def has_pages(path: Path) -> bool:
    """Say whether a file is a TIFF of several pages. Reading it reports any damage."""
    with suppress(OSError, SyntaxError, ValueError), TiffImagePlugin.TiffImageFile(path) as image:
        return bool(image.is_animated)
    return False


def read_image(path: Path, options: ReadOptions, *, exact: bool = False) -> Scan:
    """Read an image of any mode and depth as one grey slice."""
    with _decoded(path) as (image, grid):
        deep = image.mode.startswith(_DEEP_MODES)
        values = np.array(image if deep else _grey(image), dtype=np.float32)[None]
    if not deep:
        values /= 255
    units = image_units_(values, path) if deep else Units(hu=False)
    return scan_of("image", values, units, grid, options, exact=exact)


def read_image_mask(path: Path) -> Tensor:
    """Read (1, H, W) labels: a palette image's indices, or any other image's grey levels."""
    with _decoded(path) as (image, _):
        as_stored = image.mode.startswith((*_DEEP_MODES, "P"))
        return torch.from_numpy(np.array(image if as_stored else _grey(image), np.int32))[None]


@contextmanager
def _decoded(path: Path) -> Iterator[tuple[Image.Image, ImageGrid]]:
    """Decode an image by its content, whatever its name, and turn it upright."""
    try:
        # Given a path, Pillow maps an uncompressed TIFF into memory and scrambles a turned one.
        with path.open("rb") as file:
            # Our own limit is lower than the one that Pillow warns of.
            with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
                image = Image.open(file, formats=_FORMATS)
            check_size(path, 1, image.height, image.width)
            # The further frames of a camera's JPEG (MPO) are previews.
            if image.format != "MPO" and getattr(image, "is_animated", False):
                raise UnreadableError(
                    path, "It has several pages. Save one image per slice, or a NIfTI volume."
                )
            deep_colour = image.mode in ("RGB", "RGBA") and ";16" in str(image.tile[:1])
            image.load()
            grid = ImageGrid(image.getexif().get(ExifTags.Base.Orientation, 1))
            yield _deep_grey(path) if deep_colour else ImageOps.exif_transpose(image), grid
    except Image.DecompressionBombError:
        raise UnreadableError(
            path, f"It is past the limit of {MAX_PIXELS:,} pixels. Scale it down."
        ) from None
    except UnidentifiedImageError:
        raise UnreadableError(
            path, "It is empty, damaged or not an image. Export it again as PNG."
        ) from None
    except (OSError, SyntaxError, TypeError, ValueError, EOFError) as error:
        cause = getattr(error, "strerror", None) or "The image is truncated or damaged"
        raise UnreadableError(path, f"{cause}. Copy or export it again.") from error


def _grey(image: Image.Image) -> Image.Image:
    """Luma, with what is transparent as black as air."""
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "black"), image.convert("RGBA"))
    return image.convert("L")


def _deep_grey(path: Path) -> Image.Image:
    """Upright luma of 16-bit colour, of which Pillow keeps only the high bytes."""
    import cv2

    pixels = cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_ANYDEPTH)
    if pixels is None:
        raise ValueError("OpenCV cannot decode it")
    return Image.fromarray(pixels)
