"""Reading a scan or a mask of any format. A format's library is imported when first needed."""

from pathlib import Path

from torch import Tensor

from covnet.imaging.finding import find_scan
from covnet.imaging.pictures import read_picture, read_picture_mask
from covnet.imaging.refusal import UnreadableError
from covnet.imaging.scan import Scan
from covnet.imaging.source import Source


def read_scan(path: str | Path | Source) -> Scan:
    """Read a picture, a NIfTI volume or a DICOM series as axial slices in the lung window.

    Args:
        path: A file, a folder that holds one scan, or a source from `find_scans`. A DICOM file
            stands for the whole series that it belongs to.

    Raises:
        CovnetError: If it gives no whole axial scan. The message names the cause and the remedy.
    """
    source = path if isinstance(path, Source) else find_scan(Path(path))
    if source.kind == "dicom":
        from covnet.imaging.dicom.pixels import read_series

        return read_series(source)
    if source.kind == "nifti":
        from covnet.imaging.nifti import read_nifti

        return read_nifti(source.path)
    return read_picture(source.path)


def read_mask(path: str | Path) -> Tensor:
    """Read a picture or NIfTI mask as (N, H, W) int32 labels, oriented like its scan's slices.

    Labels are as stored: 0 and 255 in a PNG that `Scan.write_mask` wrote, 0 and 1 in a NIfTI.
    """
    source = find_scan(Path(path))
    if source.kind == "dicom":
        raise UnreadableError(source.path, "DICOM masks are not supported. Convert it to NIfTI.")
    if source.kind == "nifti":
        from covnet.imaging.nifti import read_nifti_mask

        return read_nifti_mask(source.path)
    return read_picture_mask(source.path)
