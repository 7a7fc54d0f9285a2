"""What the header of a volume must meet in every format, before a voxel is read."""

import math
import os
from collections.abc import Sequence
from pathlib import Path

from covnet.imaging.refusal import UnreadableError


def check_shape(path: Path, shape: Sequence[int], *, grey: bool) -> None:
    """Refuse anything but one volume with one real number a voxel."""
    if not grey:
        raise UnreadableError(path, "Its voxels are colours, vectors or complex. Export it in HU.")
    if len(shape) < 2 or min(shape) < 1 or math.prod(shape[3:]) > 1:
        raise UnreadableError(
            path,
            f"Its shape, {tuple(shape)}, is not that of one volume. Save one 3D volume per file.",
        )


def data_file_beside(path: Path, name: str) -> Path:
    """The one data file that a header names, which must lie in the header's folder or below."""
    if name.upper().split()[:1] == ["LIST"] or ("%" in name and not (path.parent / name).exists()):
        raise UnreadableError(
            path, "Its voxels are in a file per slice. Save it as one .mha, .nrrd or NIfTI file."
        )
    file = Path(os.path.normpath(path.parent / name))
    # A header and its data may both be links into another folder.
    folders = (path.parent.resolve(), path.resolve().parent)
    if not any(file.resolve().is_relative_to(folder) for folder in folders):
        raise UnreadableError(
            path,
            "Its header points to a data file outside its folder. Move that file beside it, and "
            "put its plain name into the header.",
        )
    if not file.is_file():
        raise UnreadableError(
            path,
            "The data file that its header names is missing. Copy it beside the header, under the "
            "name that the header gives.",
        )
    return file
