"""TIFF stacks and TIFF images of more than 8 bits, with the metadata of ImageJ and OME.

Pillow knows nothing of those axes and spacings, and it swaps the bytes of some 16-bit files.
"""

import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple
from xml.etree import ElementTree

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from covnet.imaging.refusal import UnreadableError, check_size, parsing

if TYPE_CHECKING:
    from tifffile import TiffFile, TiffPageSeries

MAGIC = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
"""The first bytes of TIFF and of BigTIFF, in both byte orders."""

_WHITE_IS_ZERO, _PALETTE, _CMYK = 0, 3, 5  # values of PhotometricInterpretation
_LUMA = (0.299, 0.587, 0.114)
# ImageJ writes a stack whose axes were never named as channels. True channels are few.
_MAX_CHANNELS = 4
_MILLIMETRES = {"mm": 1.0, "cm": 10.0, "m": 1000.0, "millimeter": 1.0, "millimetre": 1.0}
_MILLIMETRES |= dict.fromkeys(["um", "µm", "\\u00b5m", "micron", "microns"], 0.001)
# Other pixel sizes come from a default unit or a printer's resolution, and not from a CT scanner.
_PIXEL_MM = (0.005, 20)

Spacing = tuple[float, float, float]


class Pages(NamedTuple):
    """The content of a TIFF file.

    Attributes:
        values: (pages, rows, columns) grey values.
        spacing: Millimetres between pages, rows and columns, if the file states all three.
        orientation: Its EXIF orientation.
    """

    values: NDArray[np.float32]
    spacing: Spacing | None
    orientation: int


def is_stack(path: Path) -> bool:
    """Say whether a file is a TIFF of several planes. Reading it reports any damage."""
    planes = 0
    with suppress(UnreadableError), _opened(path) as file:
        planes = sum(math.prod(_stack_axes(series).values()) for series in _images(file))
    return planes > 1


def is_deep(path: Path) -> bool:
    """Say whether a file is a TIFF with more than 8 bits for each sample, damaged or not."""
    bits = 0
    with path.open("rb") as stream:
        if stream.read(4) not in MAGIC:
            return False
    with suppress(UnreadableError), _opened(path) as file:
        bits = int(np.max(file.pages.first.bitspersample))
    return bits > 8


def read_pages(path: Path) -> Pages:
    """Read one image or one stack.

    Raises:
        UnreadableError: If it is damaged, or has several time points, channels or stacks.
    """
    with _opened(path) as file:
        images = _images(file)
        _check_one_stack(images, path)
        first = images[0].keyframe
        planes = [_grey(series) for series in images]
        values = planes[0] if len(planes) == 1 else np.concatenate(planes)
        imagej = file.imagej_metadata or {}
        # ImageJ stores signed values as unsigned ones, with a linear calibration function.
        if imagej.get("cf") == 0:
            values *= imagej.get("c1", 1)
            values += imagej.get("c0", 0)
        return Pages(values, _spacing(file), int(first.tags.valueof("Orientation", 1)))


@contextmanager
def _opened(path: Path) -> Iterator["TiffFile"]:
    """Open a file. tifffile only logs some damage and then returns fewer pages, so that raises."""
    from tifffile import TiffFile

    levels = [logging.NOTSET]

    def note_and_hide(record: logging.LogRecord) -> bool:  # Its messages can quote the header.
        levels.append(record.levelno)
        return False

    logger = logging.getLogger("tifffile")
    logger.addFilter(note_and_hide)
    try:
        # An OME header can name further files, which are not opened.
        with parsing(path, "TIFF"), TiffFile(path, _multifile=False) as file:
            yield file
            if max(levels) >= logging.ERROR:
                raise EOFError
    finally:
        logger.removeFilter(note_and_hide)


def _images(file: "TiffFile") -> list["TiffPageSeries"]:
    """Return a file's series of pages, without thumbnails."""
    return [series for series in file.series if not series.keyframe.is_reduced] or file.series


def _stack_axes(series: "TiffPageSeries") -> dict[int, int]:
    """Return the length of each axis along which a series has several planes."""
    axes = enumerate(zip(series.axes, series.shape, strict=True))
    return {axis: length for axis, (name, length) in axes if name not in "YXS" and length > 1}


def _check_one_stack(images: Sequence["TiffPageSeries"], path: Path) -> None:
    sizes = {(series.keyframe.imagelength, series.keyframe.imagewidth) for series in images}
    if len(sizes) > 1:
        raise UnreadableError(path, "Its pages differ in size. Save one scan per file.")
    for series in images:
        axes = _stack_axes(series)
        channels = any(series.axes[axis] == "C" and axes[axis] <= _MAX_CHANNELS for axis in axes)
        # A program that appends one page at a time makes a series of each page.
        if len(axes) > 1 or channels or (axes and len(images) > 1):
            raise UnreadableError(
                path,
                "It has several time points, channels or stacks. Save one 3D volume per file.",
            )
    check_size(path, len(images) * math.prod(_stack_axes(images[0]).values()), *sizes.pop())
    # tifffile fills in zeros for the pages that a header promises and the file lacks.
    file = images[0].parent
    promised = (file.imagej_metadata or {}).get("images", 1) if file else 1
    is_short = promised > len(images) * math.prod(_stack_axes(images[0]).values())
    if (is_short and "S" not in images[0].axes) or any(None in list(series) for series in images):
        raise UnreadableError(
            path, "Some of its pages are missing, or lie in other files. Save it as one file."
        )


def _grey(series: "TiffPageSeries") -> NDArray[np.float32]:
    """Decode a series as (pages, rows, columns). Colour becomes luma."""
    page, pixels = series.keyframe, series.asarray(maxworkers=1)
    if pixels.dtype.kind not in "biuf":
        raise TypeError("The samples are complex")
    if page.photometric == _PALETTE and page.colormap is not None and pixels.itemsize == 1:
        shift = 8 if page.colormap.max() > 255 else 0
        pixels = _luma((page.colormap.T[None] >> shift).astype(np.uint8), page.photometric)[0][
            pixels
        ]
    elif "S" in series.axes:
        samples = np.moveaxis(pixels, series.axes.index("S"), -1)
        pixels = _luma(samples.reshape(-1, *samples.shape[-2:]), page.photometric)
    elif page.photometric == _WHITE_IS_ZERO and pixels.itemsize == 1:
        pixels = ~pixels
    return pixels.reshape(-1, page.imagelength, page.imagewidth).astype(np.float32, copy=False)


def _luma(samples: NDArray[Any], photometric: int) -> NDArray[Any]:
    """Turn (rows, columns, samples) into grey, exactly as 8-bit images of other formats are."""
    if samples.shape[-1] < len(_LUMA):  # grey, with transparency
        return samples[..., 0]
    if samples.dtype != np.uint8:
        luma = samples[..., :3] @ _LUMA
        return np.asarray(luma if samples.dtype.kind == "f" else luma.round())
    mode = "CMYK" if photometric == _CMYK else "RGB"
    content = samples[..., : len(mode)].tobytes()
    return np.asarray(Image.frombytes(mode, samples.shape[1::-1], content).convert("L"))


def _spacing(file: "TiffFile") -> Spacing | None:
    """Return the spacing that ImageJ's or OME's metadata state, if it is complete and plausible."""
    try:
        between, row, column = _ome_spacing(file) if file.is_ome else _imagej_spacing(file)
    except (KeyError, ValueError, ZeroDivisionError, IndexError):
        return None
    low, high = _PIXEL_MM
    is_plausible = low <= min(row, column) <= max(row, column) <= high and 0 < between < math.inf
    return (between, row, column) if is_plausible else None


def _ome_spacing(file: "TiffFile") -> list[float]:
    pixels = ElementTree.fromstring(file.ome_metadata or "").findall(".//{*}Pixels")[0].attrib
    sizes = [f"PhysicalSize{axis}" for axis in "ZYX"]
    return [float(pixels[size]) * _MILLIMETRES[pixels.get(f"{size}Unit", "µm")] for size in sizes]


def _imagej_spacing(file: "TiffFile") -> list[float]:
    metadata, (across, down) = file.imagej_metadata or {}, file.pages.first.resolution
    sizes = {"zunit": abs(float(metadata["spacing"])), "yunit": 1 / down, "unit": 1 / across}
    return [
        size * _MILLIMETRES[str(metadata.get(key, metadata["unit"])).lower()]
        for key, size in sizes.items()
    ]
