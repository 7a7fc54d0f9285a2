"""What a file is, by its name or else by its first bytes."""

from pathlib import Path
from typing import Literal

from covnet.imaging import tiff
from covnet.imaging.refusal import UnreadableError
from covnet.imaging.source import Kind

IMAGE_SUFFIXES = (
    *(".png", ".jpg", ".jpeg", ".jfif", ".tif", ".tiff", ".bmp", ".webp", ".gif"),
    *(".pgm", ".ppm", ".jp2"),
)
_VOLUMES: dict[Kind, tuple[str, ...]] = {
    "nifti": (".nii", ".nii.gz"),
    "metaimage": (".mha", ".mhd"),
    "nrrd": (".nrrd", ".nhdr"),
    "numpy": (".npy",),
}
_VOXELS = (".raw", ".zraw", ".raw.gz")
_DICOM = (".dcm", ".dicom", ".ima")
_ARCHIVES = (".zip", ".tar", ".tar.gz", ".tgz", ".7z", ".rar")
_OTHER_IMAGES = (
    *(".heic", ".heif", ".avif", ".jxl", ".psd", ".svg", ".npz", ".h5", ".mat"),
    *(".hdr", ".img", ".mgz", ".mp4", ".avi"),
)
_NO_SCANS = (
    *(".txt", ".md", ".csv", ".tsv", ".xls", ".xlsx", ".ods", ".json", ".xml", ".yaml", ".yml"),
    *(".pdf", ".doc", ".docx", ".rtf", ".htm", ".html", ".log", ".py", ".ipynb", ".ckpt"),
    ".ctbl",  # the colour table that 3D Slicer saves with a mask
    # A hospital's disc carries its own viewer.
    *(".exe", ".dll", ".jar", ".ini", ".inf", ".ico", ".chm", ".css", ".js", ".db"),
)
_IMAGE_MAGIC = (b"\x89PNG", b"\xff\xd8\xff", *tiff.MAGIC)
# DICOM without its preamble opens with a little-endian tag of group 2 or 8.
_BARE_DICOM = (b"\x02\0", b"\x08\0")


def is_disc_index(path: Path) -> bool:
    """Say whether a file is a disc's `DICOMDIR`, under any name that copying a disc gives it."""
    return path.name.upper().removesuffix(";1").rstrip(".") == "DICOMDIR" and path.is_file()


def is_dicom(path: Path) -> bool:
    """Say whether a file is certainly DICOM: it has a DICOM suffix, or the standard's prefix."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return path.name.lower().endswith(_DICOM) or file.read(132)[128:] == b"DICM"


def may_be_mask(path: Path) -> bool:
    """Say whether a file is not merely a mask's companion, such as its data file or its notes."""
    return path.is_file() and not path.name.lower().endswith((*_VOXELS, *_NO_SCANS))


def kind_of(path: Path) -> Kind | Literal["zip"] | None:
    """The format of a file, or None if it is certainly not a scan.

    Raises:
        UnreadableError: If it may hold slices that cannot be read.
    """
    name = path.name.lower()
    if not path.is_file():
        raise UnreadableError(path, "There is no such file or folder. Check the path or link.")
    if name.endswith((".tif", ".tiff")) and tiff.is_stack(path):
        return "tiff"
    if name.endswith(IMAGE_SUFFIXES):
        return "image"
    for kind, suffixes in _VOLUMES.items():
        if name.endswith(suffixes):
            return kind
    if name.endswith(_VOXELS):
        raise UnreadableError(
            path,
            "It holds voxels without a header. Name the .mhd or .nhdr file that describes them.",
        )
    if name.endswith(_DICOM):
        return "dicom"
    if name.endswith(_NO_SCANS):
        return None
    if name.endswith(_ARCHIVES):
        if path.with_name(path.stem.removesuffix(".tar")).is_dir():
            return None
        if name.endswith(".zip"):
            return "zip"
        raise UnreadableError(path, "It is an archive. Unpack it, or move it away.")
    if not name.endswith(_OTHER_IMAGES):
        with path.open("rb") as file:
            head = file.read(132)
        if head[128:] == b"DICM":
            return "dicom"
        if head.startswith(_IMAGE_MAGIC):
            return "tiff" if head.startswith(tiff.MAGIC) and tiff.is_stack(path) else "image"
        # A DICOM file that is truncated within its preamble holds only zeros.
        if head.startswith(_BARE_DICOM) or (len(head) < 132 and not any(head[:128])):
            return "dicom"
        if all(byte >= 32 or byte in b"\t\r\n" for byte in head):
            return None
    raise UnreadableError(
        path, "Its format is not supported. Convert it to PNG, NIfTI or DICOM, or move it away."
    )
