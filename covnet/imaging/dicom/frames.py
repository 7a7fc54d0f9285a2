"""Decoding slices into their rescaled values."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pydicom
from numpy.typing import NDArray
from pydicom import uid
from pydicom.pixels.processing import apply_modality_lut

from covnet.imaging.dicom.decoders import decoder_for
from covnet.imaging.dicom.headers import Header
from covnet.imaging.dicom.privacy import DAMAGED, unquoted
from covnet.imaging.refusal import UnreadableError, check_size
from covnet.imaging.window import AIR

_UNDECODABLE = (
    "Its pixels are damaged, or compressed in a way that cannot be decoded. Export it again, "
    "uncompressed."
)


def decode(header: Header) -> NDArray[np.float32]:
    """One slice's values."""
    check_size(header.path, 1, *header.shape)
    plane = np.empty(header.shape, np.float32)
    decode_into(plane[None], [header])
    return plane


def decode_into(values: NDArray[np.float32], headers: Sequence[Header]) -> None:
    """Fill each plane of `values` with its slice. Each file is opened once."""
    indices: dict[Path, list[int]] = defaultdict(list)
    for index, header in enumerate(headers):
        indices[header.path].append(index)
    for path, planes in indices.items():
        encoding = headers[planes[0]].encoding
        if encoding.start is None:
            raise UnreadableError(path, DAMAGED)
        with unquoted(path, _UNDECODABLE), path.open("rb") as file:
            file.seek(encoding.start)
            deflated = encoding.syntax == uid.DeflatedExplicitVRLittleEndian
            frames = decoder_for(encoding.syntax).iter_array(
                pydicom.dcmread(file, force=True).PixelData if deflated else file,
                indices=[headers[index].frame for index in planes],
                decoding_plugin="pydicom" if encoding.syntax == uid.RLELossless else "",
                **encoding.layout,
            )
            for index, (stored, _) in zip(planes, frames, strict=True):
                _rescale(stored, headers[index], values[index])


def _rescale(stored: NDArray[Any], header: Header, plane: NDArray[np.float32]) -> None:
    """Fill `plane` with rescaled values, and its padding with air."""
    intercept = header.intercept or 0
    if header.encoding.table:
        plane[:] = apply_modality_lut(stored, header.encoding.table)
    elif header.slope == 1 and intercept % 1 == 0 and stored.itemsize <= 2:
        np.add(stored, np.float32(intercept), out=plane)  # Exact, and needs no float64 copy.
    else:
        plane[:] = stored.astype(np.float64) * header.slope + intercept
    if header.encoding.padding:
        # The cast mends a signed value that was written as unsigned.
        low, high = np.sort(np.array(header.encoding.padding).astype(stored.dtype))
        # A padding value that tissue can have too would punch holes into the body.
        plane[(stored >= low) & (stored <= high) & (np.abs(plane) > -AIR)] = AIR
