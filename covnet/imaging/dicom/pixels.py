"""Decoding a series into Hounsfield units."""

from pathlib import Path

import numpy as np
import pydicom
import torch
from numpy.typing import NDArray
from pydicom.dataset import Dataset
from pydicom.pixels.processing import apply_modality_lut

from covnet.imaging.dicom.decoders import decoder_for
from covnet.imaging.dicom.headers import read_header, transfer_syntax
from covnet.imaging.dicom.privacy import DAMAGED, unquoted
from covnet.imaging.dicom.stack import stack_slices
from covnet.imaging.refusal import UnreadableError
from covnet.imaging.scan import Scan
from covnet.imaging.source import Source
from covnet.imaging.volume import VolumeGrid
from covnet.imaging.window import AIR, window_hu_, window_unitless_

_UNDECODABLE = (
    "Its pixels are damaged, or compressed in a way that cannot be decoded. Export it again, "
    "uncompressed."
)


def read_series(source: Source) -> Scan:
    """Decode a series a slice at a time, straight into its final place."""
    headers = []
    for file in source.files:
        if (header := read_header(file)) is None:
            raise UnreadableError(file, DAMAGED)
        headers.append(header)
    stack = stack_slices(headers, source.path)
    rows, columns = headers[0].shape
    grid = VolumeGrid.at((columns, rows, len(stack.slices)), stack.affine)
    values = np.empty(grid.shape, np.float32)
    stored = grid.as_stored(values).T
    for plane, header in zip(stored, stack.slices, strict=True):
        data = _decode(header.path, plane)

    slices = torch.from_numpy(values)[:, None]
    # MONOCHROME1 only says how to display HU, but a converter may have inverted the values too.
    inverted = data.PhotometricInterpretation == "MONOCHROME1"
    if "RescaleIntercept" in data and data.BitsAllocated > 8 and not inverted:
        return Scan("dicom", slices, window_hu_(slices), grid.spacing, grid)
    hu = window_unitless_(slices, source.path)
    if hu is None and inverted:
        slices.neg_().add_(1)
    return Scan("dicom", slices, hu, grid.spacing, grid)


def _decode(path: Path, plane: NDArray[np.float32]) -> Dataset:
    """Fill `plane` with a file's rescaled values, and its padding with air."""
    with unquoted(path, _UNDECODABLE):
        data = pydicom.dcmread(path, force=True)
        syntax = data.file_meta.TransferSyntaxUID = transfer_syntax(data)
        pixels, _ = decoder_for(syntax).as_array(data)
        plane[:] = apply_modality_lut(pixels, data)
        if (padding := data.get("PixelPaddingValue")) is not None:
            limits = np.array([padding, data.get("PixelPaddingRangeLimit", padding)])
            # The cast mends a signed value that was written as unsigned.
            low, high = np.sort(limits.astype(pixels.dtype))
            padded = (pixels >= low) & (pixels <= high)
            # A padding value that tissue can have too would punch holes into the body.
            plane[padded & (np.abs(plane) > -AIR)] = AIR
    return data
