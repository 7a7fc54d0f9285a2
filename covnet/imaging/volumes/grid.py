"""A voxel grid in patient space, and how its axes map to those of axial slices."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import nibabel as nib
import numpy as np
from isal import igzip
from nibabel import orientations
from numpy.typing import NDArray

Voxel = TypeVar("Voxel", bound=np.generic)
Affine = NDArray[np.float64]

LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])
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
    """The shape and place of a volume.

    Attributes:
        header: A NIfTI header of nothing but geometry.
        turned: The directions of the stored axes, such as `LPS`, where they are not the header's.
    """

    header: nib.Nifti1Header
    turned: str | None = None
    suffix: str = ".nii.gz"

    @classmethod
    def like(cls, header: nib.Nifti1Header) -> "VolumeGrid":
        """The grid of a NIfTI file, without its descriptions and extensions."""
        bare = type(header)()
        for name in _GEOMETRY:
            bare[name] = header[name]
        if bare["sform_code"] and not _spans_space(bare.get_sform()):
            bare["sform_code"] = 0
        if not bare["sform_code"] and not _spans_space(bare.get_best_affine()):
            bare["qform_code"], bare["pixdim"] = 0, 1
        if bare["sform_code"] and not bare["qform_code"] and _is_sheared(bare.get_sform()):
            bare.set_qform(_without_shear(bare.get_sform()), "scanner")
        return cls(bare)

    @classmethod
    def at(cls, shape: tuple[int, ...], affine: Affine, *, placed: bool = True) -> "VolumeGrid":
        """A grid whose `affine` takes voxel indices to the scanner's RAS millimetres.

        If it is not `placed`, only the lengths of its axes are known.
        """
        header = nib.Nifti1Header()
        header.set_data_shape(shape)
        header.set_xyzt_units("mm")
        if _spans_space(affine):
            code = "scanner" if placed else "unknown"
            header.set_sform(affine, code)
            # ITK cannot use the sform of a tilted gantry, and takes the qform in its place.
            header.set_qform(_without_shear(affine), code)
        return cls(header)

    @property
    def stored_shape(self) -> tuple[int, ...]:
        """The lengths of the three stored axes."""
        return tuple(map(int, (*self.header.get_data_shape(), 1, 1)[:3]))

    @property
    def shape(self) -> tuple[int, ...]:
        """The number of slices, rows and columns."""
        return tuple(self.stored_shape[axis] for axis in self._axes)

    @property
    def affines(self) -> list[Affine]:
        """From voxel indices to RAS millimetres: the header's, then ITK's if that differs."""
        unit = _MILLIMETRES.get(int(self.header["xyzt_units"]) % 8, 1.0)
        best = np.diag([unit, unit, unit, 1]) @ self.header.get_best_affine()
        return [best, _without_shear(best)] if _is_sheared(best) else [best]

    @property
    def orientation(self) -> str:
        """The directions in which the stored axes run."""
        return self.turned or "".join(orientations.aff2axcodes(self.header.get_best_affine()))

    @property
    def is_placed(self) -> bool:
        """Whether the header gives directions at all."""
        return bool(self.header["sform_code"] or self.header["qform_code"])

    @property
    def is_oriented(self) -> bool:
        """Whether it gives directions other than the identity that array tools write."""
        if not self.is_placed:
            return False
        # ITK's identity shows a single slice as an image viewer would.
        plane = self.stored_shape[2] == 1 and self.orientation == "LPS"
        return plane or not np.array_equal(np.abs(self.affines[0]), np.eye(4))

    @property
    def is_doubtful(self) -> bool:
        """Whether the header is the identity of NIfTI or ITK with no more than a spacing added."""
        affine = self.affines[0]
        diagonal = np.array_equal(affine, np.diag(affine.diagonal()))
        return diagonal and self.orientation in ("RAS", "LPS")

    @property
    def spacing(self) -> tuple[float, float, float] | None:
        """Millimetres between slices, rows and columns, unless they are mere placeholders."""
        between, row, column = np.linalg.norm(self.affines[0][:3, self._axes], axis=0).tolist()
        placeholders = between == row == column == 1 and not self.is_oriented
        return None if placeholders else (between, row, column)

    def as_stored(self, slices: NDArray[Voxel]) -> NDArray[Voxel]:
        """A view of (N, H, W) slices with the grid's own axes, to read from or to fill."""
        view: NDArray[Voxel] = orientations.apply_orientation(slices, self._to_stored)
        return view

    def as_slices(self, voxels: NDArray[Any], dtype: type[Voxel]) -> NDArray[Voxel]:
        """A copy of voxels that have the grid's own axes, as (N, H, W) slices."""
        slices = np.empty(self.shape, dtype)
        self.as_stored(slices)[:] = voxels
        return slices

    def save(self, mask: NDArray[np.uint8], path: Path) -> None:
        """Write a mask with the grid's axes, shape and affine."""
        voxels = self.as_stored(mask).reshape(self.header.get_data_shape())
        is_nifti2 = isinstance(self.header, nib.Nifti2Header)
        kind: type[nib.Nifti1Image] = nib.Nifti2Image if is_nifti2 else nib.Nifti1Image
        # ISA-L is several times as fast as zlib. Without a name and a time, equal masks are equal
        # files.
        with path.open("wb") as file, igzip.IGzipFile("", "wb", 1, file, mtime=0) as stream:
            kind(voxels, None, self.header, dtype=np.uint8).to_stream(stream)

    @property
    def _to_stored(self) -> Any:
        return orientations.ornt_transform(_SLICE_AXES, orientations.axcodes2ornt(self.orientation))

    @property
    def _axes(self) -> NDArray[np.intp]:
        """The stored axis of the slices, the rows and the columns."""
        return np.asarray(self._to_stored[:, 0], np.intp)


def _spans_space(affine: Affine) -> bool:
    return bool(np.isfinite(affine).all() and np.linalg.matrix_rank(affine[:3, :3]) == 3)


def _is_sheared(affine: Affine) -> bool:
    return not np.allclose(affine, _without_shear(affine), atol=1e-5 * np.abs(affine[:3, :3]).max())


def _without_shear(affine: Affine) -> Affine:
    """Make the third axis perpendicular to the first two, as ITK does with a tilted series."""
    normal = np.cross(affine[:3, 0], affine[:3, 1])
    length = np.linalg.norm(affine[:3, 2]) / np.linalg.norm(normal)
    square = affine.copy()
    square[:3, 2] = normal * np.copysign(length, normal @ affine[:3, 2])
    return square
