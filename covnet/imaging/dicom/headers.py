"""What one DICOM file's header says about its slice."""

import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np
import pydicom
from pydicom import uid
from pydicom.datadict import tag_for_keyword
from pydicom.dataset import Dataset
from pydicom.multival import MultiValue

from covnet.errors import CovnetError
from covnet.imaging.dicom.patients import Identity, identity_of
from covnet.imaging.dicom.privacy import DAMAGED, unquoted
from covnet.imaging.refusal import UnreadableError

_MAX_TILT = math.radians(35)
# Only these are named in messages, since the tag itself can hold any text.
_MODALITIES = {
    "MR": "MRI",
    "PT": "PET",
    "NM": "nuclear medicine",
    "US": "ultrasound",
    "CR": "an X-ray",
    "DX": "an X-ray",
}
_LOCALISERS = {"LOCALIZER", "SCOUT", "TOPOGRAM"}
_PROJECTIONS = {"MIP", "MINIP", "MIN IP", "MAX_IP", "MIN_IP", "VRT"}
_CHEST = ("CHEST", "THORA", "LUNG")
# The tag (FFFE,E0DD) and its zero length, which close compressed pixel data.
_END_OF_PIXELS = b"\xfe\xff\xdd\xe0\0\0\0\0"
_TAIL = 4096


@dataclass(frozen=True)
class Plane:
    """Where a slice lies, in DICOM's millimetres: x to the left, y to the back, z to the head.

    Attributes:
        origin: The centre of the first pixel.
        axes: The step to the next column, then the step to the next row.
    """

    origin: tuple[float, ...]
    axes: tuple[tuple[float, ...], ...]

    @property
    def normal(self) -> tuple[float, ...]:
        """The unit vector across the slice that points towards the feet."""
        normal = np.cross(self.axes[0], self.axes[1])
        return tuple(normal / math.copysign(float(np.linalg.norm(normal)), -normal[2]))


@dataclass(frozen=True, repr=False)
class Header:
    """The little that is kept of an image's header.

    Attributes:
        unfit: What the image is, if it is not an axial CT slice.
        whole: Whether the file is long enough for its pixels.
    """

    path: Path
    identity: Identity
    study: str
    series: str
    instance: str
    series_number: int
    acquisition: int
    chest: bool
    original: bool
    frames: int
    shape: tuple[int, int]
    thickness: float
    plane: Plane | None
    unfit: str | None
    whole: bool


def read_header(path: Path) -> Header | None:
    """Read a file up to its pixels; None if it is a report, an index or another non-image."""
    with unquoted(path), path.open("rb") as file:
        data = pydicom.dcmread(file, stop_before_pixels=True, force=True)
        if "Rows" not in data:
            kind = data.file_meta.get("MediaStorageSOPClassUID") or data.SOPClassUID
            if not data or "Image Storage" in kind.name:
                raise UnreadableError(path, DAMAGED)
            return None
        image_type = set(_text(data, "ImageType").upper().split("\\"))
        body_part = _text(data, "BodyPartExamined").upper()
        frames = int(_number(data, "NumberOfFrames")) or 1
        plane = _plane(data)
        return Header(
            path=path,
            identity=identity_of(
                *(_text(data, f"Patient{x}") for x in ("ID", "Name", "BirthDate"))
            ),
            study=_text(data, "StudyInstanceUID"),
            series=_text(data, "SeriesInstanceUID"),
            instance=_text(data, "SOPInstanceUID"),
            series_number=int(_number(data, "SeriesNumber")),
            acquisition=int(_number(data, "AcquisitionNumber")),
            chest=not body_part or any(word in body_part for word in _CHEST),
            original="DERIVED" not in image_type,
            frames=frames,
            shape=(int(data.Rows), int(data.Columns)),
            thickness=abs(_number(data, "SliceThickness")),
            plane=plane,
            unfit=_unfit(data, image_type, plane, frames),
            whole=_whole(data, frames, file),
        )


def read_tag(path: Path, keyword: str) -> str | None:
    """The text of a tag, or None if it is absent or empty."""
    if tag_for_keyword(keyword) is None:
        raise CovnetError(
            f"{keyword!r} is not a DICOM keyword. Use one such as PatientID, AccessionNumber or "
            "StudyInstanceUID."
        )
    with unquoted(path):
        return _text(pydicom.dcmread(path, stop_before_pixels=True, force=True), keyword) or None


def transfer_syntax(data: Dataset) -> uid.UID:
    """How a file is encoded; DICOM's default for one that lacks the preamble and does not say."""
    return uid.UID(data.file_meta.get("TransferSyntaxUID", uid.ImplicitVRLittleEndian))


def _text(data: Dataset, keyword: str) -> str:
    value = data.get(keyword)
    if isinstance(value, MultiValue):
        return "\\".join(map(str, value))
    return "" if value is None else str(value).strip()


def _number(data: Dataset, keyword: str) -> float:
    """A number that the slice can do without: zero if an anonymiser blanked or overwrote it."""
    try:
        return float(data.get(keyword) or 0)
    except ValueError:
        return 0


def _plane(data: Dataset) -> Plane | None:
    keywords = ("ImagePositionPatient", "ImageOrientationPatient", "PixelSpacing")
    if not all(data.get(keyword) for keyword in keywords):
        return None
    origin, cosines, spacing = (np.array(data.get(keyword), float) for keyword in keywords)
    # PixelSpacing lists the step between rows first; the cosines, the way along a row first.
    axes = cosines.reshape(2, 3) * spacing[::-1, None]
    if not (np.isfinite(origin + axes).all() and np.cross(*axes).any()):
        return None
    return Plane(tuple(origin.tolist()), tuple(map(tuple, axes.tolist())))


def _unfit(data: Dataset, image_type: set[str], plane: Plane | None, frames: int) -> str | None:
    if (modality := _text(data, "Modality")) != "CT":
        return f"another modality ({_MODALITIES.get(modality, 'not CT')})"
    if image_type & _LOCALISERS:
        return "a localiser"
    if image_type & _PROJECTIONS:
        return "a projection"
    if not data.PhotometricInterpretation.startswith("MONOCHROME"):
        return "a colour picture"
    if plane is None:
        # A multi-frame file keeps its positions elsewhere, and may well be the study's main series.
        return None if frames > 1 else "a picture without a position, such as a dose report"
    if abs(plane.normal[2]) < math.cos(_MAX_TILT):
        return "a view that is not axial"
    return None


def _whole(data: Dataset, frames: int, file: BinaryIO) -> bool:
    """Whether the pixels, which `file` stands just before, are all there."""
    syntax = transfer_syntax(data)
    if syntax == uid.DeflatedExplicitVRLittleEndian:
        return True  # The whole file was inflated to reach the header.
    start, end = file.tell(), file.seek(0, os.SEEK_END)
    if syntax in uid.UncompressedTransferSyntaxes:
        samples = 2 if data.PhotometricInterpretation == "YBR_FULL_422" else data.SamplesPerPixel
        bits: int = frames * data.Rows * data.Columns * samples * data.BitsAllocated
        tag_and_length = 8 if syntax.is_implicit_VR else 12
        return end - start >= tag_and_length + bits // 8
    file.seek(max(start, end - _TAIL))
    return _END_OF_PIXELS in file.read()
