"""Scans that have been found, and not yet read."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from covnet.imaging import archives
from covnet.imaging.dicom.patients import Identity, patient_keys
from covnet.imaging.names import path_key

Kind = Literal["image", "nifti", "metaimage", "nrrd", "numpy", "tiff", "dicom"]


@dataclass(frozen=True)
class Source:
    """One scan to read. It has the same kind, patient and tags in a folder, a zip or a disc.

    Attributes:
        path: The file; for DICOM the series' folder, or its first file if the folder holds
            several studies. `read_scan(path)` gives the same scan as `read_scan(source)`.
        kind: The format of the scan itself, also if it lies in a zip archive.
        files: Every file that the scan is read from; for DICOM, in order of position.
        patient: A key that is equal for one person's DICOM studies, or None where the headers
            do not say who was scanned. It is a digest of guessable text: never write it out.
        notes: What was decided in choosing the files. They become part of `Scan.notes`.
        members: If `path` is a zip archive, the names of the scan's files in it.
        identity: Digests of the DICOM header's patient fields, from which `patient` follows.
        sharp_kernel: See `Scan.sharp_kernel`.
    """

    path: Path
    kind: Kind
    files: tuple[Path, ...] = field(hash=False)  # A table may look a series up once for each file.
    patient: str | None = field(default=None, repr=False)
    notes: tuple[str, ...] = ()
    members: tuple[str, ...] = field(default=(), hash=False, repr=False)
    identity: Identity | None = field(default=None, repr=False)
    sharp_kernel: str = ""

    @property
    def place(self) -> Path:
        """Its path in a tree, where a zip of a DICOM series counts as a folder of its name."""
        return self.path.with_suffix("") if self.members and self.kind == "dicom" else self.path

    @property
    def folder(self) -> Path:
        """The folder that holds its files, which for a zip of a DICOM series is `place`."""
        if self.place != self.path:
            return self.place
        return (self.files[0] if self.files else self.path).parent

    def tag(self, keyword: str) -> str | None:
        """The text of a DICOM tag such as `AccessionNumber`, or None if the scan has none.

        It may identify a person: match by it, and keep it out of messages and files.
        """
        if self.kind != "dicom":
            return None
        from covnet.imaging.dicom.tags import read_tag

        if not self.members:
            return read_tag(self.files[0], self.files[0], keyword)
        with archives.opened_member(self.path, self.members[0]) as file:
            return read_tag(file, self.path, keyword)

    @contextmanager
    def unpacked(self) -> Iterator["Source"]:
        """Yield the scan as ordinary files. Those of an archive exist only within the block."""
        if not self.members:
            yield self
            return
        with archives.unpacked(self.path, self.members) as (_, names):
            files = tuple(names)
            yield replace(self, path=files[0], files=files, members=())


@dataclass
class Found:
    """The result of a search.

    Attributes:
        sources: The scans, in natural order.
        left_out: Paths that were passed over without harm, each with the reason.
        failed: Paths that may hold a scan and give none, each with the cause and the remedy.
    """

    sources: list[Source] = field(default_factory=list)
    left_out: list[tuple[Path, str]] = field(default_factory=list)
    failed: list[tuple[Path, str]] = field(default_factory=list)

    def finish(self, identities: Iterable[Identity] = ()) -> None:
        """Give the DICOM scans their patients, and put all three lists in natural order.

        Whether an id names one person depends on who else has it. So all scans of a search are
        judged together, whether they lie in folders, in archives or on discs.

        Args:
            identities: Those of further images that came together with these scans.
        """
        of_scans = (source.identity for source in self.sources if source.identity)
        keys = patient_keys([*identities, *of_scans])
        self.sources = [
            replace(source, patient=keys[source.identity]) if source.identity else source
            for source in sorted(self.sources, key=lambda source: path_key(source.path))
        ]
        for notes in (self.left_out, self.failed):
            notes.sort(key=lambda note: path_key(note[0]))
