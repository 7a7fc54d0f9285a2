"""Images, volumes and DICOM series in; masks on their own grids out."""

from covnet.imaging.canvas import Canvas
from covnet.imaging.finding import find_scans
from covnet.imaging.names import free_name, is_litter, natural_key
from covnet.imaging.options import ReadOptions
from covnet.imaging.reading import read_hounsfield, read_mask, read_scan, read_thinned
from covnet.imaging.refusal import MaskError, UnreadableError
from covnet.imaging.resizing import resize
from covnet.imaging.scan import Scan
from covnet.imaging.source import Found, Source
from covnet.imaging.thinning import SLICE_STEP
from covnet.imaging.window import LUNG_WINDOW, lung_window

__all__ = [
    "LUNG_WINDOW",
    "SLICE_STEP",
    "Canvas",
    "Found",
    "MaskError",
    "ReadOptions",
    "Scan",
    "Source",
    "UnreadableError",
    "find_scans",
    "free_name",
    "is_litter",
    "lung_window",
    "natural_key",
    "read_hounsfield",
    "read_mask",
    "read_scan",
    "read_thinned",
    "resize",
]
