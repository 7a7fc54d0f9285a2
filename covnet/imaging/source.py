"""Scans that have been found, and not yet read."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from covnet.imaging.names import path_key

Kind = Literal["image", "nifti", "metaimage", "nrrd", "numpy", "tiff", "dicom", "zip"]


@dataclass(frozen=True)
class Source:
    """One thing to read.

    Attributes:
        path: The file; for DICOM the series' folder, or its first file if the folder holds
            several studies. `read_scan(path)` gives the same scan as `read_scan(source)`.
        kind: The format.
        files: Every file that the scan is read from; for DICOM, in order of position.
        patient: A key that is equal for one person's DICOM studies, or None where the headers
            do not say who was scanned. It is a digest of guessable text: never write it out.
        notes: What was decided in choosing the files. They become part of `Scan.notes`.
    """

    path: Path
    kind: Kind
    files: tuple[Path, ...] = field(hash=False)  # a table may look a series up once for each file
    patient: str | None = field(default=None, repr=False)
    notes: tuple[str, ...] = ()

    def tag(self, keyword: str) -> str | None:
        """The text of a DICOM tag such as `AccessionNumber`, or None if the scan has none.

        It may identify a person: match by it, and keep it out of messages and files.
        """
        if self.kind != "dicom":
            return None
        from covnet.imaging.dicom.tags import read_tag

        return read_tag(self.files[0], keyword)


@dataclass
class Found:
    """What a search turned up.

    Attributes:
        sources: The scans, in natural order.
        left_out: Paths that were passed over without harm, each with the reason.
        failed: Paths that may hold a scan and give none, each with the cause and the remedy.
    """

    sources: list[Source] = field(default_factory=list)
    left_out: list[tuple[Path, str]] = field(default_factory=list)
    failed: list[tuple[Path, str]] = field(default_factory=list)

    def sort(self) -> None:
        """Put all three lists in natural order."""
        self.sources.sort(key=lambda source: path_key(source.path))
        for notes in (self.left_out, self.failed):
            notes.sort(key=lambda note: path_key(note[0]))
