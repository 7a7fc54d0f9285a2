"""Reading a volume of any format as a scan."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from covnet.imaging.options import STATE_ORIENTATION, ReadOptions
from covnet.imaging.refusal import MaskError, UnreadableError
from covnet.imaging.scan import Scan, scan_of
from covnet.imaging.source import Source
from covnet.imaging.units import stored_hu_, volume_units_
from covnet.imaging.units.peaks import neighbours
from covnet.imaging.volumes import arrays, metaimage, nifti, nrrd
from covnet.imaging.volumes.anatomy import DARK_GREY, DARK_HU, possible_orientations
from covnet.imaging.volumes.grid import VolumeGrid

_READERS: dict[str, Callable[[Path], tuple[NDArray[np.float32], VolumeGrid]]] = {
    "nifti": nifti.read,
    "metaimage": metaimage.read,
    "nrrd": nrrd.read,
    "numpy": arrays.read_numpy,
    "tiff": arrays.read_tiff,
}
_FEW_LABELS = 15
_MAX_LABELS = 128
_MIN_BACKGROUND = 0.3


def read_voxels(source: Source) -> tuple[NDArray[np.float32], VolumeGrid]:
    """A volume's values as (N, H, W) slices, laid out as its header says."""
    return _READERS[source.kind](source.path)


def read_volume(source: Source, options: ReadOptions, *, exact: bool = False) -> Scan:
    """Read a volume, and decide its unit and its orientation. See `read_hounsfield` for `exact`."""
    values, grid = read_voxels(source)
    # A mask has a background of 0, which a digital phantom lacks.
    if _holds_labels(values) and not (exact and values.all()):
        raise MaskError(source.path, "It is blank or a mask of labels. Name the CT volume itself.")
    units = (stored_hu_ if exact else volume_units_)(values, source.path)
    turn: tuple[str, ...] = ()
    if not grid.is_oriented or grid.is_doubtful:
        voxels = grid.as_stored(values)
        possible = possible_orientations(voxels, DARK_HU if units.hu else DARK_GREY)
        orientation, turn = _choose(grid, possible, options.orientation, source.path)
        if orientation:
            grid = replace(grid, turned=orientation)
            values = grid.as_slices(voxels, np.float32)
        del voxels
    scan = scan_of(source.kind, values, units, grid, options, exact=exact)
    volumes = None
    if grid.spacing:
        volume = abs(np.linalg.det(grid.affines[0]))
        volumes = torch.full((len(values),), volume, dtype=torch.float64)
    return replace(scan, spacing=grid.spacing, voxel_volumes=volumes, notes=turn + scan.notes)


def _holds_labels(values: NDArray[np.float32]) -> bool:
    """Whether it is a mask: a few small whole numbers, or uniform regions on a background of 0."""
    low, high = values.min(), values.max()
    if not low >= 0 or np.isinf(high):
        return False
    if high > _FEW_LABELS:
        here, beside = neighbours(values)
        count = len(np.unique(here))
        has_background = count == 2 or np.sum(here == 0) > _MIN_BACKGROUND * len(here)
        if not has_background or count > _MAX_LABELS:
            return False
        marked = (here > 0) & (beside > 0)
        if np.sum(marked & (here != beside)) > 0.1 * marked.sum():
            return False
    return all((plane == plane.round()).all() for plane in values)


def _choose(
    grid: VolumeGrid, possible: set[str], stated: str | None, path: Path
) -> tuple[str | None, tuple[str, ...]]:
    """The orientation to use in place of the header's, if any, and notes on where it came from."""
    header_fits = grid.is_oriented and grid.orientation in possible
    if header_fits and len(possible) == 1:
        return None, ()
    if stated:
        note = f"Its header has no real orientation, so it was read as {stated}, as you set."
        doubt = f"Its anatomy does not fit {stated}. Check the orientation."
        return stated, (note,) if stated in possible else (note, doubt)
    if header_fits:
        return None, (f"Its orientation, {grid.orientation}, may be a placeholder. It was kept.",)
    if len(possible) == 1:
        [only] = possible
        note = f"It has no true orientation, and was turned upright from the anatomy: {only}."
        return only, (note,)
    hint = f" It fits {' or '.join(sorted(possible))}." if len(possible) <= 4 else ""
    raise UnreadableError(
        path,
        "Its header has no orientation, or only a placeholder, and the anatomy does not settle "
        f"it.{hint} {STATE_ORIENTATION} Or convert it from DICOM again.",
    )
