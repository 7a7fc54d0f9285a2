"""Reading a series as a scan."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from covnet.imaging.dicom.frames import decode_into
from covnet.imaging.dicom.headers import Header, Parsed, read_headers
from covnet.imaging.dicom.privacy import DAMAGED
from covnet.imaging.dicom.repeats import without_repeats
from covnet.imaging.dicom.stack import Stack, stack_slices
from covnet.imaging.options import ReadOptions
from covnet.imaging.refusal import UnreadableError
from covnet.imaging.scan import Scan, scan_of
from covnet.imaging.source import Source
from covnet.imaging.thinning import spaced
from covnet.imaging.units import Units, check_hu_, volume_units_
from covnet.imaging.volumes.grid import VolumeGrid


def read_series(
    source: Source, options: ReadOptions, parsed: Parsed, *, exact: bool = False
) -> Scan:
    """Read a whole series. See `read_hounsfield` for `exact`."""
    headers = [header for file in source.files for header in _slices_in(file, parsed)]
    # The search has left out repeated files, but it cannot leave out a part of a file.
    if len(headers) > len(source.files):
        headers = without_repeats(headers, source.path)
    return _decode(stack_slices(headers, source.path), source, options, exact=exact)


def read_some_files(source: Source, options: ReadOptions, step: float) -> tuple[Scan, range] | None:
    """Open only the files of the `spaced` slices; None unless there is a file for each slice."""
    first, last = (_slices_in(source.files[at], {}) for at in (0, -1))
    if len(source.files) < 2 or len(first) > 1 or len(last) > 1:
        return None
    length = math.dist(first[0].plane.origin, last[0].plane.origin)
    positions = spaced(len(source.files), length / (len(source.files) - 1), step)
    headers = [_slices_in(source.files[at], {})[0] for at in positions]
    # The search has already checked the whole series for gaps.
    return _decode(stack_slices(headers, source.path, gaps=False), source, options), positions


def _slices_in(file: Path, parsed: Parsed) -> list[Header]:
    frames = [header for header in parsed.get(file) or read_headers(file) if not header.unfit]
    if not frames:
        raise UnreadableError(file, DAMAGED)
    return frames


def _decode(stack: Stack, source: Source, options: ReadOptions, *, exact: bool = False) -> Scan:
    """Decode a slice at a time, straight into its final place."""
    headers = stack.slices
    rows, columns = headers[0].shape
    grid = VolumeGrid.at((columns, rows, len(headers)), stack.affine)
    values = np.empty(grid.shape, np.float32)
    decode_into(grid.as_stored(values).T[:: stack.direction], stack.slices)
    units = series_units_(values, headers, source.path)
    scan, spectrum = (
        scan_of("dicom", values, units, grid, options, exact=exact),
        headers[0].spectrum,
    )
    return replace(
        scan,
        spacing=grid.spacing,
        voxel_volumes=torch.from_numpy(stack.voxel_volumes),
        notes=source.notes + spectrum.notes + scan.notes,
        sharp_kernel=source.sharp_kernel,
        kev=spectrum.unconventional_kev,
    )


def series_units_(values: NDArray[np.float32], headers: Sequence[Header], path: Path) -> Units:
    """Bring the rescaled values of some slices to HU or to [0, 1], in place."""
    layout = headers[0].encoding.layout
    # MONOCHROME1 only says how to display HU, but a converter may have inverted the values too.
    inverted = layout["photometric_interpretation"] == "MONOCHROME1"
    stated = {header.intercept is not None for header in headers}
    if len(stated) > 1:
        raise UnreadableError(
            path, "Only some of its slices have a RescaleIntercept. Export the series again."
        )
    if all(stated) and layout["bits_allocated"] > 8 and not inverted:
        return check_hu_(values, path)
    if inverted and values.min() >= 0 and values.max() <= 255:
        values /= -255
        values += 1
    return volume_units_(values, path)
