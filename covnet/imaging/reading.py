"""Reading a scan or a mask of any format."""

from pathlib import Path

from torch import Tensor

from covnet.imaging.finding import find_scans
from covnet.imaging.pictures import read_picture, read_picture_mask
from covnet.imaging.refusal import UnreadableError
from covnet.imaging.scan import Scan
from covnet.imaging.source import Source


def read_scan(path: str | Path | Source) -> Scan:
    """Read a picture."""
    if isinstance(path, Source):
        return read_picture(path.path)
    found = find_scans(path)
    if found.failed:
        raise UnreadableError(*found.failed[0])
    return read_picture(Path(path))


def read_mask(path: str | Path) -> Tensor:
    """Read (N, H, W) int32 labels."""
    return read_picture_mask(Path(path))
