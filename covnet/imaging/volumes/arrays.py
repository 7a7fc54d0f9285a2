"""Voxels without a geometry: a NumPy array, or the pages of a TIFF file."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageSequence

from covnet.imaging.refusal import UnreadableError, check_size, parsing
from covnet.imaging.volumes.checks import check_shape
from covnet.imaging.volumes.grid import VolumeGrid


def read_numpy(path: Path) -> tuple[NDArray[np.float32], VolumeGrid]:
    """Read an array into (N, H, W) slices. Mapping it refuses pickles, and reads no voxel yet."""
    with parsing(path, "a NumPy array of numbers"):
        voxels = np.lib.format.open_memmap(path, "r").squeeze()
        check_shape(path, voxels.shape, grey=voxels.dtype.kind in "biuf")
        grid = _unplaced(path, (1, *voxels.shape)[-3:])  # one slice is like a stack of them
        return grid.as_slices(voxels.reshape(grid.stored_shape), np.float32), grid


def read_tiff(path: Path) -> tuple[NDArray[np.float32], VolumeGrid]:
    """Read the pages into (N, H, W) slices. The stored axes are pages, rows and columns."""
    with parsing(path, "TIFF"), path.open("rb") as file, Image.open(file) as image:
        grid = _unplaced(path, (getattr(image, "n_frames", 1), image.height, image.width))
        values = np.empty(grid.shape, np.float32)
        for plane, page in zip(grid.as_stored(values), ImageSequence.Iterator(image), strict=True):
            if page.size[::-1] != plane.shape:
                raise UnreadableError(path, "Its pages differ in size. Save one scan per file.")
            plane[:] = np.asarray(page if page.mode.startswith(("I", "F")) else page.convert("L"))
        return values, grid


def _unplaced(path: Path, shape: tuple[int, ...]) -> VolumeGrid:
    check_size(path, *sorted((*shape, 1))[-3:])
    return VolumeGrid.at(shape, np.eye(4), placed=False)
