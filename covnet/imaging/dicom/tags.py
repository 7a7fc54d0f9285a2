"""The values of single tags, with a default for those that are absent, blank or overwritten."""

import math
from functools import cache
from pathlib import Path
from typing import IO, BinaryIO, cast

import pydicom
from pydicom.datadict import tag_for_keyword
from pydicom.dataset import Dataset
from pydicom.multival import MultiValue
from pydicom.tag import Tag

from covnet.errors import CovnetError
from covnet.imaging.dicom.privacy import unquoted

_tag = cache(Tag)


def read_tag(file: Path | IO[bytes], path: Path, keyword: str) -> str | None:
    """The text of a tag in a file, or None if it is absent or empty. Errors name `path`."""
    if tag_for_keyword(keyword) is None:
        raise CovnetError(
            f"{keyword!r} is not a DICOM keyword. Use one such as PatientID, AccessionNumber or "
            "StudyInstanceUID."
        )
    with unquoted(path):
        data = pydicom.dcmread(cast(BinaryIO, file), stop_before_pixels=True, force=True)
        return text(data, keyword) or None


def text(data: Dataset, keyword: str) -> str:
    """Any tag as text, in the file's character set."""
    value = data.get(keyword)
    if isinstance(value, MultiValue):
        return "\\".join(map(str, value))
    return "" if value is None else str(value).strip()


def code(data: Dataset, keyword: str) -> str:
    """A code, UID or decimal string in capitals. It skips pydicom's slow check of the value."""
    element = data.get_item(_tag(keyword))
    if element is None:
        return ""
    if isinstance(element.value, bytes):
        return element.value.decode("latin-1").strip(" \0").upper()
    return text(data, keyword).upper()


def numbers(data: Dataset, keyword: str) -> tuple[float, ...]:
    """The values of a decimal string, which must be well formed; none if it is blank."""
    values = tuple(float(part) for part in code(data, keyword).split("\\") if part.strip())
    if not all(map(math.isfinite, values)):
        raise ValueError(f"{keyword} is not finite")
    return values


def number(data: Dataset, keyword: str) -> float:
    """The number in an optional tag. It is zero if an anonymiser blanked or overwrote it."""
    try:
        return numbers(data, keyword)[0]
    except (ValueError, IndexError):
        return 0
