"""What a dataset lists: labelled images and scans, found but not yet decoded."""

import logging
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from covnet.columns import heading_key
from covnet.data.exclusions import Reason
from covnet.errors import CovnetError, listing
from covnet.imaging import Source, is_litter, natural_key
from covnet.imaging.finding import Search

log = logging.getLogger(__name__)

LeftOut = tuple[Path, str]
"""A file or folder that is not used, and the reason."""


@dataclass(frozen=True)
class Item:
    """One image, volume or series of a dataset.

    Attributes:
        source: Its files.
        label: Its class.
        patient: Whose it is, if the dataset says.
        part: `train`, `val` or `test`, if the dataset has its own split.
        lungs: Its lung mask, if it has one.
        lesions: Its lesion mask, if it has one.
        columns: Whatever else the dataset says about it, such as a table's other columns.
        slice_labels: The classes of its slices without and with a lesion, if its lesion mask
            labels each slice. None for a class leaves those slices out.
        folder: A folder that holds this patient's scans alone, whatever their ids say.
        site: Within what its ids are numbered, if they are not unique in the dataset.
        in_scan_folder: Whether it is one of a folder's images, which together are one scan.
        row: Where a table describes it, for messages.
        screened: Whether it must show lungs to be used. Published datasets are used whole.
        cells: Its row of a table under the headings as they were typed, with the label, patient
            and part. The path and the DICOM tags that found the scan are not in it.
        ambiguous: The columns in which it has a number that can be read in two ways, or two rows
            that disagree. Each has the message that refuses the column.
        duplicate_masks: Further files with the name of one of its masks, in other formats.
        has_empty_id: Whether its table gives ids, and leaves this one empty.
    """

    source: Source
    label: str
    patient: str | None = None
    part: str | None = None
    lungs: Path | None = None
    lesions: Path | None = None
    columns: Mapping[str, str] = field(default_factory=dict)
    slice_labels: tuple[str | None, str | None] | None = None
    folder: Path | None = None
    site: str | None = None
    in_scan_folder: bool = False
    row: str | None = None
    screened: bool = True
    cells: Mapping[str, str] = field(default_factory=dict)
    ambiguous: Mapping[str, str] = field(default_factory=dict)
    duplicate_masks: tuple[Path, ...] = ()
    has_empty_id: bool = False

    @property
    def masks(self) -> list[Path]:
        """All of its mask files."""
        return [path for path in (self.lungs, self.lesions, *self.duplicate_masks) if path]

    @property
    def labels(self) -> list[str]:
        """The classes that its slices can have."""
        return [label for label in self.slice_labels or [self.label] if label is not None]


class Omitted(NamedTuple):
    """An item of a dataset that is not used. `Cohort.excluded` is made from these."""

    item: Item
    reason: Reason
    message: str


@dataclass(frozen=True)
class Listing:
    """What a dataset holds.

    Attributes:
        items: The labelled scans.
        faults: A message for each file that cannot be read.
        left_out: Every file, folder and table row that was passed over, for the log.
        omitted: The scans and table rows among those, with what is known about each.
    """

    items: Sequence[Item]
    faults: Sequence[str] = ()
    left_out: Sequence[LeftOut] = ()
    omitted: Sequence[Omitted] = ()


def check_unambiguous(items: Iterable[Item], heading: str) -> None:
    """Refuse a column in which any item's value is ambiguous."""
    for item in items:
        for typed_heading, message in item.ambiguous.items():
            if heading_key(typed_heading) == heading_key(heading):
                raise CovnetError(message)


def subfolders(folder: Path) -> list[Path]:
    """Return a folder's folders in natural order, without the ones that systems leave behind."""
    folders = (path for path in folder.iterdir() if path.is_dir() and not is_litter(path.name))
    return sorted(folders, key=lambda path: natural_key(path.name))


def unwrap(root: Path, landmark: str) -> Path | None:
    """Return the folder that holds `landmark`: the root, or one that unzipping put inside it."""
    candidates = (root, *subfolders(root))
    return next((folder for folder in candidates if (folder / landmark).exists()), None)


class Finder:
    """Finds scans, and keeps the faults for one message that lists each of them once.

    Attributes:
        search: Finds scans too, but notes nothing about the other files.
    """

    def __init__(self, search: Search | None = None) -> None:
        self.faults: list[str] = []
        self.left_out: list[LeftOut] = []
        self.omitted: list[Omitted] = []
        self.search = search or Search()
        self._noted: set[int] = set()

    def __call__(self, path: Path) -> list[Source]:
        """Return the scans under a path."""
        result = self.search(path)
        if id(result) not in self._noted:
            self._noted.add(id(result))
            self.faults += [fault(*failure) for failure in result.failed]
            self.left_out += result.left_out
        return result.sources

    def omit(self, item: Item, reason: Reason, message: str) -> None:
        """Note that a scan or a table's row is not used, so that the results can account for it."""
        self.omitted.append(Omitted(item, reason, message))
        self.left_out.append((item.source.path, message))

    def listing(self, items: Iterable[Item]) -> Listing:
        """Return a dataset's items with all that was noted while they were found."""
        return Listing(tuple(items), self.faults, self.left_out, self.omitted)


def fault(path: Path, reason: str) -> str:
    """Return the message for a failure, as one line that names its path once."""
    return reason if str(path) in reason else f"{path}: {reason}"


def report(verb: str, notes: Sequence[LeftOut]) -> None:
    """Say what was done with some files, in one line for each reason."""
    example = {reason: path for path, reason in reversed(notes)}
    for reason, count in Counter(reason for _, reason in notes).items():
        more = f" and {count - 1:,} more" if count > 1 else ""
        log.info("%s %s%s: %s", verb, example[reason], more, reason)


def refuse(faults: Sequence[str]) -> None:
    """Stop if there are faults, listing every one."""
    if faults:
        raise CovnetError(
            f"{len(faults)} file(s) cannot be used. Repair or remove them:{listing(faults)}"
        )
