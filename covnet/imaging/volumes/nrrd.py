"""NRRD: a text header, with the voxels after it (.nrrd) or in a file of their own (.nhdr)."""

import math
import re
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any, NamedTuple

import nrrd  # type: ignore[import-untyped]
import numpy as np
from numpy.typing import NDArray

from covnet.imaging.refusal import MaskError, UnreadableError, check_size, parsing
from covnet.imaging.volumes.checks import check_shape, data_file_beside
from covnet.imaging.volumes.grid import VolumeGrid
from covnet.imaging.volumes.inflating import inflated

# The signs that take a space's coordinates to RAS. The other spaces say nothing of the patient.
_SPACES = {
    **dict.fromkeys(["right-anterior-superior", "ras"], (1, 1, 1)),
    **dict.fromkeys(["left-anterior-superior", "las"], (-1, 1, 1)),
    **dict.fromkeys(["left-posterior-superior", "lps"], (-1, -1, 1)),
}
_SPATIAL = {"domain", "space", "none", "???"}
_PER_AXIS = ("space directions", "spacings", "units")
_SEGMENT_KEY = re.compile(r"Segment(\d+)_")
_SKIPS = ("line skip", "lineskip", "byte skip", "byteskip")
_MILLIMETRES = {
    **dict.fromkeys(["", "mm", "millimeter", "millimetre", "pixel"], 1.0),
    **dict.fromkeys(["cm", "centimeter", "centimetre"], 10.0),
    **dict.fromkeys(["m", "meter", "metre"], 1000.0),
    **dict.fromkeys(["um", "micron", "micrometer", "micrometre"], 0.001),
}


class Segment(NamedTuple):
    """Where a segmentation from 3D Slicer stores one of its segments."""

    layer: int
    value: int


def data_file(path: Path) -> Path:
    """The file that holds the voxels."""
    with parsing(path, "NRRD"):
        return _data_file(path, nrrd.read_header(str(path)))


def read(path: Path) -> tuple[NDArray[np.float32], VolumeGrid]:
    """Decode a volume into (N, H, W) slices."""
    with parsing(path, "NRRD"), path.open("rb") as file:
        header = nrrd.read_header(file)
        if _segments_in_header(header):
            raise MaskError(path, "It is a segmentation from 3D Slicer. Name the CT volume itself.")
        if _has_layers(header):
            raise UnreadableError(path, "It is a list of volumes. Save one 3D volume per file.")
        [voxels], grid = _layers(path, header, file)
        return grid.as_slices(voxels, np.float32), grid


def read_segments(path: Path) -> tuple[list[NDArray[Any]], list[Segment], VolumeGrid]:
    """Decode a mask. 3D Slicer puts segments that overlap into separate layers.

    Returns:
        The layers with the grid's own axes, the segments that the header lists, and the grid.
    """
    with parsing(path, "NRRD"), path.open("rb") as file:
        header = nrrd.read_header(file)
        layers, grid = _layers(path, header, file)
        segments = _segments_in_header(header)
        if any(not 0 <= segment.layer < len(layers) for segment in segments):
            raise ValueError("A segment lies in a layer that the file lacks")
        return layers, segments, grid


def _has_layers(header: dict[str, Any]) -> bool:
    return len(header["sizes"]) == 4 and header.get("kinds", [""])[0].lower() == "list"


def _segments_in_header(header: dict[str, Any]) -> list[Segment]:
    numbers = sorted({int(match[1]) for key in header if (match := _SEGMENT_KEY.match(key))})
    # Before version 4.11, Slicer gave each segment its own layer and the value 1.
    return [
        Segment(
            int(header.get(f"Segment{number}_Layer", number if _has_layers(header) else 0)),
            int(header.get(f"Segment{number}_LabelValue", 1)),
        )
        for number in numbers
    ]


def _layers(
    path: Path, header: dict[str, Any], file: IO[bytes]
) -> tuple[list[NDArray[Any]], VolumeGrid]:
    """Decode each layer of a file whose header has just been read. Most files have one."""
    first_axis = int(_has_layers(header))
    shape = tuple(map(int, header["sizes"][first_axis:]))
    count = int(header["sizes"][0]) if first_axis else 1
    kinds = header.get("kinds", [])[first_axis:][:3]
    check_shape(path, shape, grey={kind.lower() for kind in kinds} <= _SPATIAL)
    check_size(path, count * math.prod(shape[2:]), shape[1], shape[0])
    spatial = {key: header[key][first_axis:] for key in _PER_AXIS if key in header}
    grid = _grid(path, header | spatial, shape[:3])
    is_attached = _data_file(path, header) == path
    if header["encoding"] in ("gz", "gzip") and is_attached and header.keys().isdisjoint(_SKIPS):
        # pynrrd inflates slowly, and without a limit. It is asked only for the type.
        dtype = _voxel_type(header)
        voxels = inflated(file, count * math.prod(shape) * dtype.itemsize).view(dtype)
    else:
        voxels = nrrd.read_data(header, file, str(path))
    return list(voxels.reshape((count, *grid.stored_shape), order="F")), grid


def _voxel_type(header: dict[str, Any]) -> np.dtype[Any]:
    """Return the type of the voxels, by having pynrrd read a single one as text."""
    with TemporaryFile() as file:
        file.write(b"0")
        file.seek(0)
        one_voxel = {"encoding": "ascii", "dimension": 1, "sizes": np.array([1])}
        dtype: np.dtype[Any] = nrrd.read_data(header | one_voxel, file).dtype
    if dtype.itemsize == 1:
        return dtype
    return dtype.newbyteorder(">" if header["endian"] == "big" else "<")


def _data_file(path: Path, header: dict[str, Any]) -> Path:
    name = header.get("datafile", header.get("data file"))
    return path if name is None else data_file_beside(path, name)


def _grid(path: Path, header: dict[str, Any], shape: tuple[int, ...]) -> VolumeGrid:
    affine = np.eye(4)
    signs = _SPACES.get(header.get("space", "").lower().removesuffix("-time"))
    if (directions := header.get("space directions")) is not None:
        axes = np.array(directions[: len(shape)], float).T[:3]
        affine[: len(axes), : len(shape)] = axes
        if axes.shape == (3, 2):
            normal = np.cross(*axes.T)
            affine[:3, 2] = normal / np.linalg.norm(normal)
        affine[: len(axes), 3] = header.get("space origin", np.zeros(len(axes)))[:3]
    elif "spacings" in header:
        affine[range(len(shape)), range(len(shape))] = header["spacings"][: len(shape)]
    if directions is None:
        affine[:, :3] *= _in_millimetres(header.get("units", []), path)
    else:
        affine[:3] *= _in_millimetres(header.get("space units", []), path)[:, None]
    placed = signs is not None and directions is not None
    return VolumeGrid.at(shape, np.diag([*(signs or (1, 1, 1)), 1]) @ affine, placed=placed)


def _in_millimetres(units: list[str], path: Path) -> NDArray[np.float64]:
    names = [unit.lower().removesuffix("s") for unit in (*units, "", "", "")[:3]]
    if not set(names) <= _MILLIMETRES.keys():
        raise UnreadableError(path, "Its unit of length is unknown. Save it in millimetres.")
    return np.array([_MILLIMETRES[name] for name in names])
