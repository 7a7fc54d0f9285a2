"""Reading a scan or a mask of any format. A format's library is imported when first needed."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from covnet.imaging.drawn import Labels
from covnet.imaging.finding import Search, find_scan
from covnet.imaging.image_masks import read_image_mask
from covnet.imaging.images import image_format, read_image
from covnet.imaging.options import ReadOptions
from covnet.imaging.refusal import UnreadableError
from covnet.imaging.scan import Scan
from covnet.imaging.source import Source
from covnet.imaging.thinning import positions_in, thinned

_DEFAULTS = ReadOptions()


def read_scan(path: str | Path | Source, options: ReadOptions = _DEFAULTS) -> Scan:
    """Read an image, a volume or a DICOM series as axial slices.

    Args:
        path: A file, a folder that holds one scan, or a source from `find_scans`. A DICOM file
            stands for the whole series that it belongs to.
        options: The window, and the orientation of volumes that state none.

    Raises:
        UnreadableError: If it gives no whole axial scan. The message names the cause and the
            remedy. For a volume of labels it is a `MaskError`.
    """
    return _read(path, options, exact=False)


def read_hounsfield(path: str | Path | Source, options: ReadOptions = _DEFAULTS) -> Scan:
    """Read a scan for measuring: its `hu` are float32, and neither rounded nor clipped.

    The scan can show any part of the body, or be a small crop. Its `slices` have no values, which
    saves half of the memory. The arguments are those of `read_scan`.

    Raises:
        UnreadableError: As `read_scan` does, and if the scan holds grey levels or scaled values.
    """
    scan = _read(path, options, exact=True)
    if scan.hu is None or scan.hu_estimated:
        raise UnreadableError(
            path.path if isinstance(path, Source) else Path(path),
            "It holds grey levels or scaled values, and not Hounsfield units. Give the DICOM "
            "series, or a volume that was converted from it without a window.",
        )
    return scan


def _read(path: str | Path | Source, options: ReadOptions, *, exact: bool) -> Scan:
    # Parsing DICOM headers takes as long as decoding the pixels, so it is not done twice.
    search = Search()
    source = path if isinstance(path, Source) else find_scan(Path(path), search)
    if source.members:
        with source.unpacked() as unpacked:
            return _read(unpacked, options, exact=exact)
    if source.kind == "image":
        return read_image(source.path, options, exact=exact)
    if source.kind == "dicom":
        from covnet.imaging.dicom.pixels import read_series

        return read_series(source, options, search.parsed, exact=exact)
    from covnet.imaging.volumes.voxels import read_volume

    return read_volume(source, options, exact=exact)


def read_thinned(source: Source, options: ReadOptions, step: float) -> tuple[Scan, range]:
    """Read a slice every `step` millimetres. Return them, and their indices in the whole scan."""
    if source.members:
        with source.unpacked() as unpacked:
            return read_thinned(unpacked, options, step)
    if source.kind == "dicom" and step:
        from covnet.imaging.dicom.pixels import read_some_files

        if slices_and_positions := read_some_files(source, options, step):
            return slices_and_positions
    scan = read_scan(source, options)
    positions = positions_in(scan, step)
    return thinned(scan, positions), positions


def storage_format(source: Source) -> str:
    """Name how a scan is stored, such as `PNG RGBA .png`. An archive around it does not count."""
    if source.kind == "dicom":
        return source.kind
    with source.unpacked() as unpacked:
        kind = image_format(unpacked.path) if source.kind == "image" else source.kind
        return f"{kind} {unpacked.path.suffix.lower()}"


def read_mask(path: str | Path, like: Scan | None = None, label: int | None = None) -> Tensor:
    """Read a mask image or volume as (N, H, W) int32 labels.

    Labels are as stored: 0 and 255 in a PNG that `Scan.write_mask` wrote, 0 and 1 in a NIfTI.
    A mask that JPEG or interpolation has blurred, or one in colour, gives the region that was
    drawn. The background is always 0.

    Args:
        path: The mask.
        like: Its scan, on whose slices the labels are placed. Without it, the mask's own header
            is trusted, even if that is a placeholder.
        label: The one value, or the one segment of a file from 3D Slicer, to keep. All else is 0.

    Raises:
        UnreadableError: If the mask cannot be read, or does not lie on the scan's grid.
    """
    labels = _read_labels(Path(path), like, label).astype(np.int32, copy=False)
    if label is not None:
        labels[labels != label] = 0
    return torch.from_numpy(labels)


def read_marked(path: Path, like: Scan, label: int | None = None) -> Tensor:
    """Return `read_mask(path, like, label) > 0`, without the memory that int32 labels take."""
    labels = _read_labels(path, like, label)
    return torch.from_numpy(labels > 0 if label is None else (labels == label) & (label > 0))


def _read_labels(path: Path, like: Scan | None, label: int | None) -> Labels:
    source = find_scan(path, Search())
    if source.kind == "dicom" or source.members:
        raise UnreadableError(
            source.path, "DICOM masks and archives are not supported. Convert it to NIfTI."
        )
    if source.kind == "image":
        labels = read_image_mask(source.path)
    else:
        from covnet.imaging.volumes.masks import read_volume_mask

        labels = read_volume_mask(source, like.grid if like else None, label)
    if like and labels.shape != like.slices[:, 0].shape:
        raise UnreadableError(
            source.path,
            f"The mask's shape {labels.shape} differs from its scan's "
            f"{tuple(like.slices[:, 0].shape)}. Save it at the size of the scan.",
        )
    return labels
