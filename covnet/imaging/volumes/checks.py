"""What the header of a volume must meet in every format, before a voxel is read."""

import math
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from covnet.errors import CovnetError, is_out_of_memory
from covnet.imaging.refusal import UnreadableError


@contextmanager
def parsing(path: Path, name: str) -> Iterator[None]:
    """Turn whatever a parser raises into a refusal that does not quote the header."""
    try:
        yield
    # A damaged header can surface as any built-in error.
    except Exception as error:
        if isinstance(error, CovnetError) or is_out_of_memory(error):
            raise
        cause = getattr(error, "strerror", None) or f"It is truncated, damaged or not {name}"
        raise UnreadableError(path, f"{cause}. Copy or export it again.") from None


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
