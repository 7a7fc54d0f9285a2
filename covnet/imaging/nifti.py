"""NIfTI volumes, in any axis order and sign."""

import math
import zlib
from pathlib import Path
from typing import cast

import nibabel as nib
import numpy as np
import torch
from nibabel.arrayproxy import ArrayProxy
from nibabel.filebasedimages import ImageFileError
from nibabel.openers import ImageOpener
from nibabel.spatialimages import HeaderDataError
from torch import Tensor

from covnet.imaging.refusal import UnreadableError, check_size
from covnet.imaging.scan import Scan
from covnet.imaging.volume import VolumeGrid
from covnet.imaging.window import window_unitless_

_MAX_LABEL = 15


def read_nifti(path: Path) -> Scan:
    """Read a volume in HU, or one that is already windowed to 0–255 or 0–1."""
    values, grid = _read(path)
    low, high = values.aminmax()
    if low >= 0 and high <= _MAX_LABEL and not any(plane.frac().any() for plane in values):
        raise UnreadableError(path, "It is blank or a mask of labels. Name the CT volume itself.")
    slices = values[:, None]
    return Scan("nifti", slices, window_unitless_(slices, path), grid.spacing, grid)


def read_nifti_mask(path: Path) -> Tensor:
    """Read (N, H, W) labels. They are rounded, since scale factors leave them slightly off."""
    return _read(path)[0].round_().to(torch.int32)


def _read(path: Path) -> tuple[Tensor, VolumeGrid]:
    """Decode a plane at a time into (N, H, W) float32, so that no second copy is ever held."""
    try:
        image = nib.load(path)
        if not isinstance(image, nib.Nifti1Image):
            raise ImageFileError
        grid = _grid(image.header, path)
        values = np.empty(grid.shape, np.float32)
        stored = grid.as_stored(values)
        with ImageOpener(str(path)) as file:
            proxy = cast(ArrayProxy, type(image).from_stream(file.fobj).dataobj)
            voxels = proxy.reshape(stored.shape)
            for index in range(stored.shape[2]):
                stored[..., index] = voxels[..., index]
            # Gzip checks its checksum only at the end of the stream.
            while file.read(2**20):
                pass
    except (ImageFileError, HeaderDataError, OSError, EOFError, ValueError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or "It is truncated, damaged or not NIfTI"
        raise UnreadableError(path, f"{cause}. Copy or export it again.") from None
    return torch.from_numpy(values), grid


def _grid(header: nib.Nifti1Header, path: Path) -> VolumeGrid:
    shape = header.get_data_shape()
    if len(shape) < 2 or min(shape) < 1 or math.prod(shape[3:]) > 1:
        raise UnreadableError(
            path, f"Its shape, {shape}, is not that of one volume. Save one 3D volume per file."
        )
    if header.get_data_dtype().kind not in "iuf":
        raise UnreadableError(path, "Its voxels are colours or complex. Export it in HU.")
    axes = header.get_best_affine()[:3, :3]
    stated = header["sform_code"] or header["qform_code"]
    if not (stated and np.isfinite(axes).all() and np.linalg.matrix_rank(axes) == 3):
        raise UnreadableError(
            path,
            "Its header has no orientation, so left cannot be told from right. Convert it from "
            "DICOM again, or save it with its affine.",
        )
    grid = VolumeGrid.like(header)
    check_size(path, *grid.shape)
    return grid
