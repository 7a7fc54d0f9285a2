"""What a DICOM file's header says about its slices."""

import math
import mmap
import os
import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

import pydicom
from pydicom import uid
from pydicom.dataset import Dataset

from covnet.imaging.dicom.patients import Identity, identity_of
from covnet.imaging.dicom.privacy import DAMAGED, unquoted
from covnet.imaging.dicom.spectra import Spectrum, spectrum_of
from covnet.imaging.dicom.tags import code, number, numbers, text
from covnet.imaging.refusal import UnreadableError, check_size

_MAX_TILT = math.radians(35)
_CT_CLASSES = {
    uid.CTImageStorage,
    uid.EnhancedCTImageStorage,
    uid.LegacyConvertedEnhancedCTImageStorage,
}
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
# Spectral CT's maps, by PS3.3 C.8.2.1.1.1 and C.11.1.1.2, and by the units that vendors write.
# A virtual non-contrast image (MAT_REMOVED) is in HU, so it is not among them.
_MAPS = {
    *("MAT_SPECIFIC", "MAT_FRACTIONAL", "MAT_MODIFIED", "MAT_VALUE_BASED"),
    *("EFF_ATOMIC_NUM", "ELECTRON_DENSITY", "IODINE"),
}
_OTHER_UNITS = re.compile(r"MG|UG|G/|ML|CM|PCT|%|IOD|Z_?EFF|HU_?MOD|^(ED|EDW|OD)$")
_CHEST = ("CHEST", "THORA", "LUNG")
# Where a multi-frame file keeps what a single slice has at the top level.
_FUNCTIONAL_GROUPS = (
    *("PlanePositionSequence", "PlaneOrientationSequence", "PixelMeasuresSequence"),
    *("PixelValueTransformationSequence", "FrameContentSequence", "CTImageFrameTypeSequence"),
    *("CTReconstructionSequence", "CardiacSynchronizationSequence"),
    *("RespiratorySynchronizationSequence", "CTXRayDetailsSequence"),
    "MultienergyCTCharacteristicsSequence",
)
_PASSES = (
    *("TemporalPositionIndex", "FrameAcquisitionNumber", "TemporalPositionIdentifier"),
    *("NominalPercentageOfCardiacPhase", "NominalPercentageOfRespiratoryPhase"),
)
# The tag (FFFE,E0DD) and its zero length, which close compressed pixel data.
_END_OF_PIXELS = b"\xfe\xff\xdd\xe0\0\0\0\0"


@dataclass(frozen=True)
class Plane:
    """Where a slice lies, in DICOM's millimetres: x to the left, y to the back, z to the head.

    Attributes:
        origin: The centre of the first pixel.
        axes: The step to the next column, then the step to the next row.
        normal: The unit vector across the slice that points towards the feet.
        area: A pixel's mm².
    """

    origin: tuple[float, ...]
    axes: tuple[tuple[float, ...], ...]
    normal: tuple[float, ...]
    area: float

    @property
    def depth(self) -> float:
        """The position along the normal."""
        return sum(a * b for a, b in zip(self.origin, self.normal, strict=True))


@dataclass(frozen=True, repr=False)
class Encoding:
    """How a file stores its pixels.

    Attributes:
        start: Their first byte in the file, or None if the file is too short for them.
        layout: The options of pydicom's decoders.
        padding: The first and last stored value of the padding around the field of view.
        table: The file's header, if that has a modality lookup table.
    """

    syntax: uid.UID
    start: int | None
    layout: dict[str, Any]
    padding: tuple[int, int] | None
    table: Dataset | None


@dataclass(frozen=True, repr=False)
class Header:
    """The parts of a DICOM header that are kept for one slice.

    Attributes:
        frame: Its index within its file.
        acquisition: What is equal for the slices of one pass of the scanner.
        spectrum: The X-ray energies that its HU stand for.
        intercept: None if the header does not say how to get HU.
        unit: The `RescaleType`.
        unfit: What the image is, if it is not an axial CT slice.
        joined: Whether its series was put together from slices that each had their own UID.
    """

    path: Path
    frame: int
    identity: Identity
    date: str
    study: str
    series: str
    instance: str
    series_number: int
    instance_number: int
    acquisition: tuple[float, ...]
    chest: bool
    original: bool
    kernel: str
    spectrum: Spectrum
    shape: tuple[int, int]
    thickness: float
    plane: Plane
    slope: float
    intercept: float | None
    unit: str
    unfit: str | None
    encoding: Encoding = field(compare=False)
    joined: bool = False

    @property
    def whole(self) -> bool:
        """Whether the file is long enough for its pixels."""
        return self.encoding.start is not None

    @property
    def place(self) -> tuple[float, ...]:
        """Its position, equal for slices that coincide."""
        return tuple(round(x, 2) for x in self.plane.origin)


Parsed = dict[Path, list[Header]]

_NOWHERE = Plane((0, 0, 0), ((0, 0, 0), (0, 0, 0)), (0, 0, 0), 0)


def read_headers(path: Path) -> list[Header]:
    """Read a file up to its pixels: a header per frame, or none for a report or an index."""
    with unquoted(path), path.open("rb") as file:
        data = pydicom.dcmread(file, stop_before_pixels=True, force=True)
        if "Rows" not in data:
            kind = data.file_meta.get("MediaStorageSOPClassUID") or data.SOPClassUID
            if not data or "Image Storage" in kind.name:
                raise UnreadableError(path, DAMAGED)
            return []
        encoding = _encoding(data, file)
        if (frames := encoding.layout["number_of_frames"]) > 1 and _modality(data) == "CT":
            check_size(path, frames, data.Rows, data.Columns)
        identity = identity_of(*(text(data, f"Patient{x}") for x in ("ID", "Name", "BirthDate")))
        return [
            _header(frame, path, index, identity, encoding)
            for index, frame in enumerate(_frames(data, frames))
        ]


def _frames(data: Dataset, count: int) -> Iterator[Dataset]:
    """Each frame's tags, as a file of that one slice would have them."""
    per_frame = data.get("PerFrameFunctionalGroupsSequence")
    shared = data.get("SharedFunctionalGroupsSequence") or []
    if _modality(data) != "CT" or not (per_frame or shared or count > 1):
        yield data
    elif per_frame and len(per_frame) != count:
        raise ValueError("The frames and their groups differ in number")
    else:
        for groups in per_frame or [Dataset()]:
            tags = dict(data.items())
            for group in (*shared, groups):
                for name in _FUNCTIONAL_GROUPS:
                    for item in group.get(name) or []:
                        tags.update(item.items())
            frame = Dataset(tags)
            frame.file_meta = data.file_meta
            if count > 1 and not per_frame:
                frame.pop("ImagePositionPatient", None)
            yield frame


def _header(
    data: Dataset, path: Path, frame: int, identity: Identity, encoding: Encoding
) -> Header:
    image_type = set((code(data, "FrameType") or code(data, "ImageType")).split("\\"))
    body_part, unit, plane = code(data, "BodyPartExamined"), code(data, "RescaleType"), _plane(data)
    thickness = abs(number(data, "SliceThickness"))
    passes = (data.get(keyword) or 0 for keyword in _PASSES)
    return Header(
        path=path,
        frame=frame,
        identity=identity,
        date=code(data, "StudyDate"),
        study=code(data, "StudyInstanceUID"),
        series=code(data, "SeriesInstanceUID"),
        instance=code(data, "SOPInstanceUID"),
        series_number=int(number(data, "SeriesNumber")),
        instance_number=int(number(data, "InstanceNumber")),
        acquisition=(
            number(data, "AcquisitionNumber"),
            *passes,
            number(data, "StackID"),
            thickness,
        ),
        chest=not body_part or any(word in body_part for word in _CHEST),
        original="DERIVED" not in image_type,
        kernel=code(data, "ConvolutionKernel"),
        spectrum=spectrum_of(data, image_type),
        shape=(encoding.layout["rows"], encoding.layout["columns"]),
        thickness=thickness,
        plane=plane,
        slope=next(iter(numbers(data, "RescaleSlope")), 0) or 1,
        intercept=next(iter(numbers(data, "RescaleIntercept")), None),
        unit=unit,
        unfit=_unfit(data, image_type, unit, plane, encoding),
        encoding=encoding,
    )


def _modality(data: Dataset) -> str:
    if modality := code(data, "Modality"):
        return modality
    kind = code(data, "SOPClassUID") or code(data.file_meta, "MediaStorageSOPClassUID")
    return "CT" if kind in _CT_CLASSES else ""


def _plane(data: Dataset) -> Plane:
    keywords = ("ImagePositionPatient", "ImageOrientationPatient", "PixelSpacing")
    origin, cosines, spacing = (numbers(data, keyword) for keyword in keywords)
    if (len(origin), len(cosines), len(spacing)) != (3, 6, 2):
        return _NOWHERE
    # PixelSpacing starts with the step between rows. The cosines start with the direction of a row.
    across = tuple(x * spacing[1] for x in cosines[:3])
    down = tuple(x * spacing[0] for x in cosines[3:])
    cross = [across[i - 2] * down[i - 1] - across[i - 1] * down[i - 2] for i in range(3)]
    if not (area := math.hypot(*cross)):
        return _NOWHERE
    towards_feet = tuple(x / math.copysign(area, -cross[2]) for x in cross)
    return Plane(origin, (across, down), towards_feet, area)


def _unfit(
    data: Dataset, image_type: set[str], unit: str, plane: Plane, encoding: Encoding
) -> str | None:
    if (modality := _modality(data)) != "CT":
        return f"another modality ({_MODALITIES.get(modality, 'not CT')})"
    if image_type & _LOCALISERS:
        return "a localiser"
    if image_type & _PROJECTIONS:
        return "a projection"
    if image_type & _MAPS or _OTHER_UNITS.search(unit):
        return "a map that is not in HU, such as an iodine map"
    if not encoding.layout["photometric_interpretation"].startswith("MONOCHROME"):
        return "a colour image"
    if plane is _NOWHERE and encoding.layout["number_of_frames"] > 1:
        return "a multi-frame file without positions"
    if plane is _NOWHERE:
        return "an image without a position, direction or pixel size, such as a dose report"
    if abs(plane.normal[2]) < math.cos(_MAX_TILT):
        return "a view that is not axial"
    return None


def _encoding(data: Dataset, file: BinaryIO) -> Encoding:
    """Describe how the pixels are stored. The position of `file` is just before them."""
    # DICOM's default, for a file that lacks the preamble and does not say.
    syntax = uid.UID(data.file_meta.get("TransferSyntaxUID") or uid.ImplicitVRLittleEndian)
    groups = data.get("PerFrameFunctionalGroupsSequence") or []
    layout = {
        "rows": int(data.Rows),
        "columns": int(data.Columns),
        "number_of_frames": int(number(data, "NumberOfFrames")) or len(groups) or 1,
        "samples_per_pixel": data.get("SamplesPerPixel") or 1,
        "photometric_interpretation": code(data, "PhotometricInterpretation") or "MONOCHROME2",
        "bits_allocated": data.BitsAllocated,
        "bits_stored": data.get("BitsStored") or data.BitsAllocated,
        "pixel_representation": data.get("PixelRepresentation") or 0,
        "pixel_keyword": "PixelData",
    }
    padding = None
    if (first := data.get("PixelPaddingValue")) is not None:
        last = data.get("PixelPaddingRangeLimit")
        padding = (first, first if last is None else last)
    table = data if data.get("ModalityLUTSequence") else None
    return Encoding(syntax, _start_of_pixels(file, syntax, layout), layout, padding, table)


def _start_of_pixels(file: BinaryIO, syntax: uid.UID, layout: dict[str, Any]) -> int | None:
    if syntax == uid.DeflatedExplicitVRLittleEndian:
        return 0  # The whole file was inflated to reach the header.
    order = ">" if syntax == uid.ExplicitVRBigEndian else "<"
    head = file.read(8)
    explicit = head[4:] in (b"OB\0\0", b"OW\0\0", b"UN\0\0")
    layout["pixel_vr"] = "OB" if head[4:6] == b"OB" else "OW"
    length = file.read(4) if explicit else head[4:]
    if head[:4] != struct.pack(f"{order}2H", 0x7FE0, 0x10) or len(length) < 4:
        return None
    start, end = file.tell(), file.seek(0, os.SEEK_END)
    if syntax not in uid.UncompressedTransferSyntaxes:
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            return start if content.rfind(_END_OF_PIXELS, start) >= 0 else None
    [stated] = struct.unpack(f"{order}I", length)
    sizes = ("number_of_frames", "rows", "columns", "bits_allocated")
    needed = math.prod(layout[size] for size in sizes) // 8
    # If there are bytes for a whole further slice, the header states the wrong sizes.
    too_long = layout["samples_per_pixel"] == 1 and stated > 2 * needed - 1 > 1
    return start if needed <= stated <= end - start and not too_long else None
