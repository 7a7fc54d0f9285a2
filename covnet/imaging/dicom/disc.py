"""A hospital's disc, whose `DICOMDIR` file lists the files that belong to it (PS3.10, 8.6)."""

import re
from collections.abc import Sequence
from pathlib import Path

import pydicom

from covnet.imaging.dicom.privacy import unquoted
from covnet.imaging.dicom.tags import text
from covnet.imaging.formats import is_dicom
from covnet.imaging.refusal import UnreadableError

_Name = tuple[str, ...]


def files_of_disc(index: Path, present: Sequence[Path]) -> list[Path]:
    """Return the files of a disc that its index lists, without previews and the viewer.

    An anonymiser may rename the files, or empty the index. If the index lists none of the files
    that are there, the disc's DICOM files are returned. The result is empty if there are none.

    Args:
        index: The `DICOMDIR` file.
        present: All other files in its folder and below.

    Raises:
        UnreadableError: If only a part of a listed series is there.
    """
    by_name = {_comparable(file.relative_to(index.parent).parts): file for file in present}
    listed: list[Path] = []
    for series in _listed_series(index):
        files = [by_name[name] for name in series if name in by_name]
        # People remove whole series on purpose, such as a dose report that shows a name.
        if 0 < len(files) < len(series):
            raise UnreadableError(
                index,
                f"It lists {len(series):,} files for the series in {files[0].parent}, and only "
                f"{len(files):,} of them are there. Copy the disc again.",
            )
        listed += files
    return listed or list(filter(is_dicom, present))


def _listed_series(index: Path) -> list[list[_Name]]:
    """Return the file names of each series of an index, or nothing if the index is damaged."""
    series: list[list[_Name]] = [[]]
    try:
        with unquoted(index):
            for record in pydicom.dcmread(index, force=True).DirectoryRecordSequence:
                name = text(record, "ReferencedFileID")
                if name and record.get("RecordInUseFlag") != 0:
                    series[-1].append(_comparable(re.split(r"[\\/]", name)))
                # The last record of a series points to no next record (PS3.3, F.3.2.2).
                if not name or not record.get("OffsetOfTheNextDirectoryRecord"):
                    series.append([])
    except UnreadableError:
        return []
    return series


def _comparable(parts: Sequence[str]) -> _Name:
    """Return a path without the letter case and the endings that copying a disc can change."""
    return tuple(re.sub(r"(\.dcm|\.)?(;1)?$", "", part.strip().lower()) for part in parts)
