"""Voxels without an orientation: a NumPy array, or the pages of a TIFF file."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from covnet.imaging import tiff
from covnet.imaging.refusal import check_size, parsing
from covnet.imaging.volumes.checks import check_shape
from covnet.imaging.volumes.grid import VolumeGrid


def read_numpy(path: Path) -> tuple[NDArray[np.float32], VolumeGrid]:
    """Read an array into (N, H, W) slices. Mapping it refuses pickles, and reads no voxel yet."""
    with parsing(path, "a NumPy array of numbers"):
        voxels = np.lib.format.open_memmap(path, "r").squeeze()
        check_shape(path, voxels.shape, grey=voxels.dtype.kind in "biuf")
        grid = _unplaced(path, (1, *voxels.shape)[-3:])  # One slice counts as a stack of one.
        return grid.as_slices(voxels.reshape(grid.stored_shape), np.float32), grid


def read_tiff(path: Path) -> tuple[NDArray[np.float32], VolumeGrid]:
    """Read the pages into (N, H, W) slices. The stored axes are pages, rows and columns."""
    values, spacing, _ = tiff.read_pages(path)
    grid = _unplaced(path, values.shape, spacing or (1, 1, 1))
    return grid.as_slices(values, np.float32), grid


def _unplaced(
    path: Path, shape: tuple[int, ...], spacing: tuple[float, ...] = (1, 1, 1)
) -> VolumeGrid:
    check_size(path, *sorted((*shape, 1))[-3:])
    return VolumeGrid.at(shape, np.diag([*spacing, 1]), placed=False)
