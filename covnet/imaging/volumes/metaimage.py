"""MetaImage: a text header, with the voxels after it (.mha) or in a file of their own (.mhd)."""

import math
import os
import re
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from covnet.imaging.refusal import UnreadableError, check_size, parsing
from covnet.imaging.volumes.checks import check_shape, data_file_beside
from covnet.imaging.volumes.grid import LPS_TO_RAS, VolumeGrid
from covnet.imaging.volumes.inflating import inflated

_TYPES = {
    **{"CHAR": "i1", "SHORT": "i2", "INT": "i4", "LONG": "i4", "LONG_LONG": "i8"},
    **{"UCHAR": "u1", "USHORT": "u2", "UINT": "u4", "ULONG": "u4", "ULONG_LONG": "u8"},
    **{"FLOAT": "f4", "DOUBLE": "f8"},
}
_SYNONYMS = {
    **dict.fromkeys(["Position", "Origin"], "Offset"),
    **dict.fromkeys(["Rotation", "Orientation"], "TransformMatrix"),
}
_MAX_LINE = 2**16


def data_file(path: Path) -> Path:
    """The file that holds the voxels."""
    with parsing(path, "MetaImage"):
        return _header(path)[1]


def read(path: Path) -> tuple[NDArray[np.float32], VolumeGrid]:
    """Decode a volume into (N, H, W) slices."""
    with parsing(path, "MetaImage"):
        fields, file, start = _header(path)
        shape = tuple(map(int, fields["DimSize"].split()))
        check_shape(path, shape, grey=fields.get("ElementNumberOfChannels", "1") == "1")
        check_size(path, math.prod(shape[2:]), shape[1], shape[0])
        if not _is_true(fields.get("BinaryData", "True")):
            raise UnreadableError(path, "Its voxels are written as text. Save them as binary.")
        is_big = fields.get("BinaryDataByteOrderMSB", fields.get("ElementByteOrderMSB", ""))
        order = ">" if _is_true(is_big) else "<"
        dtype = np.dtype(order + _TYPES[fields["ElementType"].removeprefix("MET_")])
        grid = VolumeGrid.at(shape[:3], _affine(fields, len(shape)))
        size = math.prod(shape) * dtype.itemsize
        with file.open("rb") as stream:
            skip = int(fields.get("HeaderSize", 0))
            if skip == -1:
                stream.seek(-size, os.SEEK_END)
            else:
                stream.seek(skip or start)
            if _is_true(fields.get("CompressedData", "")):
                data, is_complete = inflated(stream, size), True
            else:
                data = np.fromfile(stream, np.uint8, size)
                surplus = file.stat().st_size - stream.tell()
                # If whole planes or a second volume are left over, the shape or the type is wrong.
                planes = (size // length for length in shape)
                is_complete = not surplus or (
                    surplus < size and all(surplus % plane_size for plane_size in planes)
                )
        if not is_complete:
            raise EOFError
        voxels = data.view(dtype).reshape(grid.stored_shape, order="F")
        return grid.as_slices(voxels, np.float32), grid


def _header(path: Path) -> tuple[dict[str, str], Path, int]:
    """The header's fields, and the file and the byte at which the voxels start."""
    fields: dict[str, str] = {}
    with path.open("rb") as file:
        while "ElementDataFile" not in fields:
            if not (line := file.readline(_MAX_LINE)) or b"\0" in line:
                raise EOFError
            key, value, *_ = map(str.strip, [*re.split("[=:]", os.fsdecode(line), maxsplit=1), ""])
            fields[_SYNONYMS.get(key, key)] = value
        if fields["ElementDataFile"].upper() == "LOCAL":
            return fields, path, file.tell()
    return fields, data_file_beside(path, fields["ElementDataFile"]), 0


def _affine(fields: dict[str, str], dimensions: int) -> NDArray[np.float64]:
    def numbers(text: str | None, default: NDArray[np.float64]) -> NDArray[np.float64]:
        return np.array(text.split(), float).reshape(default.shape) if text else default

    spacing = numbers(
        fields.get("ElementSpacing") or fields.get("ElementSize"), np.ones(dimensions)
    )
    # Each row of the matrix is the direction of one axis.
    axes = numbers(fields.get("TransformMatrix"), np.eye(dimensions)).T * spacing
    affine, axes_used = np.eye(4), min(dimensions, 3)
    affine[:axes_used, :axes_used] = axes[:axes_used, :axes_used]
    affine[:axes_used, 3] = numbers(fields.get("Offset"), np.zeros(dimensions))[:axes_used]
    return LPS_TO_RAS @ affine


def _is_true(text: str) -> bool:
    return text.startswith(("T", "t", "1"))
