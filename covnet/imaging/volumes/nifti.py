"""NIfTI-1 and NIfTI-2."""

from pathlib import Path
from typing import Any, cast

import nibabel as nib
import numpy as np
from isal import igzip
from nibabel.arrayproxy import ArrayProxy
from nibabel.filebasedimages import ImageFileError
from numpy.typing import NDArray

from covnet.imaging.refusal import check_size, parsing
from covnet.imaging.volumes.checks import check_shape
from covnet.imaging.volumes.grid import VolumeGrid


def read(path: Path, *, keep_integers: bool = False) -> tuple[NDArray[Any], VolumeGrid]:
    """Decode a plane at a time into (N, H, W) slices, so that no second copy is ever held.

    They are float32. With `keep_integers`, integers without scale factors keep their type, which
    for a mask takes a quarter of the memory.
    """
    with parsing(path, "NIfTI"):
        image = nib.load(path)
        if not isinstance(image, nib.Nifti1Image):
            raise ImageFileError
        check_shape(path, image.shape, grey=image.get_data_dtype().kind in "iuf")
        grid = VolumeGrid.like(image.header)
        check_size(path, *grid.shape)
        dtype, scaled = image.get_data_dtype(), cast(ArrayProxy, image.dataobj)
        is_integer = dtype.kind in "iu" and (scaled.slope, scaled.inter) == (1, 0)
        values = np.empty(grid.shape, dtype.type if keep_integers and is_integer else np.float32)
        stored = grid.as_stored(values)
        with igzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            proxy = cast(ArrayProxy, type(image).from_stream(file).dataobj)
            voxels = proxy.reshape(stored.shape)
            for index in range(stored.shape[2]):
                stored[..., index] = voxels[..., index]
            # Gzip checks its checksum only at the end of the stream.
            while file.read(2**20):
                pass
    return values, grid
