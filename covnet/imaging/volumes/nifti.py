"""NIfTI-1 and NIfTI-2."""

from pathlib import Path
from typing import Any, cast

import nibabel as nib
import numpy as np
from isal import igzip
from nibabel.arrayproxy import ArrayProxy
from nibabel.filebasedimages import ImageFileError
from nibabel.volumeutils import apply_read_scaling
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
        proxy = cast(ArrayProxy, image.dataobj)
        is_integer = proxy.dtype.kind in "iu" and (proxy.slope, proxy.inter) == (1, 0)
        values = np.empty(
            grid.shape, proxy.dtype.type if keep_integers and is_integer else np.float32
        )
        # The file's first axis changes fastest, so its planes are those of the transposed array.
        planes = grid.as_stored(values).T
        stored = np.empty(planes.shape[1:], proxy.dtype)
        with igzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            file.seek(proxy.offset)
            for plane in planes:
                if file.readinto(stored.view(np.uint8).reshape(-1).data) < stored.nbytes:
                    raise EOFError
                plane[:] = apply_read_scaling(stored, proxy.slope, proxy.inter)
            # Gzip checks its checksum only at the end of the stream.
            while file.read(2**20):
                pass
    return values, grid
