"""Single slices as PNG, JPEG, TIFF and the like."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from covnet.imaging import tiff
from covnet.imaging.options import ReadOptions
from covnet.imaging.refusal import MAX_PIXELS, UnreadableError, check_size
from covnet.imaging.scan import Scan, scan_of
from covnet.imaging.units import Units, image_units_

_FORMATS = ("PNG", "JPEG", "TIFF", "BMP", "WEBP", "GIF", "PPM", "JPEG2000")
# The transposition that takes an upright image back to its stored layout, by EXIF orientation.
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
    if tiff.is_deep(path):
        return "TIFF of more than 8 bits"
    with Image.open(path, formats=_FORMATS) as image:
        return f"{image.format} {image.mode}"


def is_deep_mode(image: Image.Image) -> bool:
    """Say whether a decoded image has more than 8 bits for each pixel's grey level."""
    return image.mode.startswith(("I", "F"))


def read_image(path: Path, options: ReadOptions, *, exact: bool = False) -> Scan:
    """Read an image of any mode and depth as one grey slice."""
    with decoded(path) as (image, grid, _):
        deep = is_deep_mode(image)
        values = np.array(image if deep else _grey(image), dtype=np.float32)[None]
    if not deep:
        values /= 255
    units = image_units_(values, path) if deep else Units(hu=False)
    return scan_of("image", values, units, grid, options, exact=exact)


@contextmanager
def decoded(path: Path) -> Iterator[tuple[Image.Image, ImageGrid, bool]]:
    """Decode an image by its content, whatever its name, and turn it upright.

    Yields:
        The image, its stored layout, and whether it was compressed as JPEG.
    """
    try:
        if tiff.is_deep(path):
            values, _, orientation = tiff.read_pages(path)
            upright = Image.fromarray(values[0])
            upright.getexif()[ExifTags.Base.Orientation] = orientation
            yield ImageOps.exif_transpose(upright), ImageGrid(orientation), False
            return
        # Given a path, Pillow maps an uncompressed TIFF into memory and scrambles a turned one.
        with path.open("rb") as file:
            # Our own limit is lower than the one that Pillow warns of.
            with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
                image = Image.open(file, formats=_FORMATS)
            check_size(path, 1, image.height, image.width)
            has_frames = getattr(image, "is_animated", False)
            # A TIFF stack is read as a volume. So this one has thumbnails, or else it is a
            # truncated stack, which `read_pages` refuses.
            if has_frames and image.format == "TIFF":
                tiff.read_pages(path)
            # The further frames of a camera's JPEG (MPO) are previews.
            elif has_frames and image.format != "MPO":
                raise UnreadableError(
                    path, "It has several pages. Save one image per slice, or a NIfTI volume."
                )
            deep_colour = image.mode in ("RGB", "RGBA") and ";16" in str(image.tile[:1])
            image.load()
            grid = ImageGrid(image.getexif().get(ExifTags.Base.Orientation, 1))
            upright = _deep_grey(path) if deep_colour else ImageOps.exif_transpose(image)
            yield upright, grid, image.format in ("JPEG", "MPO")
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
    """Return the luma. Transparent pixels become black, as air is."""
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "black"), image.convert("RGBA"))
    return image.convert("L")


def _deep_grey(path: Path) -> Image.Image:
    """Return the upright luma of 16-bit colour. Pillow would keep only the high bytes."""
    import cv2

    pixels = cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_ANYDEPTH)
    if pixels is None:
        raise ValueError("OpenCV cannot decode it")
    return Image.fromarray(pixels)
