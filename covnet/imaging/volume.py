"""A voxel grid in patient space, and the turn between its axes and those of our slices."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import nibabel as nib
import numpy as np
from nibabel import orientations
from numpy.typing import NDArray

Voxel = TypeVar("Voxel", bound=np.generic)

# Slices run towards the feet, rows towards the back, columns towards the patient's left.
_SLICE_AXES = orientations.axcodes2ornt("IPL")
_GEOMETRY = (
    *("dim", "pixdim", "xyzt_units", "sform_code", "srow_x", "srow_y", "srow_z", "qform_code"),
    *("quatern_b", "quatern_c", "quatern_d", "qoffset_x", "qoffset_y", "qoffset_z"),
)
# By NIfTI's code for the unit of length; an unstated unit is taken as millimetres.
_MILLIMETRES = {1: 1000.0, 3: 0.001}


@dataclass(frozen=True, eq=False)
class VolumeGrid:
    """The shape and place of a volume, held as a NIfTI header of nothing but geometry."""

    header: nib.Nifti1Header
    suffix: str = ".nii.gz"

    @classmethod
    def like(cls, header: nib.Nifti1Header) -> "VolumeGrid":
        """The grid of a NIfTI file, without its descriptions and extensions."""
        bare = type(header)()
        for name in _GEOMETRY:
            bare[name] = header[name]
        return cls(bare)

    @classmethod
    def at(cls, shape: tuple[int, int, int], affine: NDArray[np.float64]) -> "VolumeGrid":
        """A grid whose `affine` takes voxel indices to the scanner's RAS millimetres."""
        header = nib.Nifti1Header()
        header.set_data_shape(shape)
        header.set_sform(affine, "scanner")
        header.set_qform(affine, "scanner")
        header.set_xyzt_units("mm")
        # A qform cannot express a tilted gantry's shear, and must not contradict the sform.
        if not np.allclose(header.get_qform(), affine, atol=1e-3):
            header["qform_code"] = 0
        return cls(header)

    @property
    def shape(self) -> tuple[int, ...]:
        """The number of slices, rows and columns."""
        stored = (*self.header.get_data_shape(), 1, 1)
        return tuple(int(stored[axis]) for axis in self._axes)

    @property
    def spacing(self) -> tuple[float, float, float]:
        """Millimetres between slices, rows and columns."""
        unit = _MILLIMETRES.get(int(self.header["xyzt_units"]) % 8, 1.0)
        steps = np.linalg.norm(self.header.get_best_affine()[:3, :3], axis=0)
        between, row, column = (unit * steps[self._axes]).tolist()
        return between, row, column

    def as_stored(self, slices: NDArray[Voxel]) -> NDArray[Voxel]:
        """A view of (N, H, W) slices with the grid's own axes, to read from or to fill."""
        view: NDArray[Voxel] = orientations.apply_orientation(slices, self._to_stored)
        return view

    def save(self, mask: NDArray[np.uint8], path: Path) -> None:
        """Write a mask with the grid's axes, shape and affine."""
        voxels = self.as_stored(mask).reshape(self.header.get_data_shape())
        second = isinstance(self.header, nib.Nifti2Header)
        kind: type[nib.Nifti1Image] = nib.Nifti2Image if second else nib.Nifti1Image
        kind(voxels, None, self.header, dtype=np.uint8).to_filename(path)

    @property
    def _to_stored(self) -> Any:
        stored = orientations.io_orientation(self.header.get_best_affine())
        return orientations.ornt_transform(_SLICE_AXES, stored)

    @property
    def _axes(self) -> NDArray[np.intp]:
        """The stored axis of the slices, the rows and the columns."""
        return np.asarray(self._to_stored[:, 0], np.intp)
