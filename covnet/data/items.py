"""What a dataset lists: labelled pictures and scans, found but not yet decoded."""

import logging
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from covnet.errors import CovnetError, listing
from covnet.imaging import Source, find_scans, is_litter, natural_key

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Item:
    """One picture, volume or series of a dataset.

    Attributes:
        source: Its files.
        label: Its class.
        patient: Whose it is, if the dataset says.
        part: `train`, `val` or `test`, if the dataset has its own split.
        lungs: Its lung mask, if it has one.
        lesions: Its lesion mask, if it has one.
    """

    source: Source
    label: str
    patient: str | None = None
    part: str | None = None
    lungs: Path | None = None
    lesions: Path | None = None


def subfolders(folder: Path) -> list[Path]:
    """Return a folder's folders in natural order, without the ones that systems leave behind."""
    found = (path for path in folder.iterdir() if path.is_dir() and not is_litter(path.name))
    return sorted(found, key=lambda path: natural_key(path.name))


def unwrap(root: Path, landmark: str) -> Path | None:
    """Return the folder that holds `landmark`: the root, or one that unzipping put inside it."""
    return next((f for f in (root, *subfolders(root)) if (f / landmark).exists()), None)


class Finder:
    """Finds scans, and keeps the faults for one message that lists them all."""

    def __init__(self) -> None:
        self.faults: list[str] = []

    def __call__(self, path: Path) -> list[Source]:
        """Return the scans under a path, and say what was passed over."""
        found = find_scans(path)
        self.faults += [fault(*failure) for failure in found.failed]
        report_left_out(found.left_out)
        return found.sources


def fault(path: Path, reason: str) -> str:
    """Word a failure as one line that names its path once."""
    return reason if str(path) in reason else f"{path}: {reason}"


def report_left_out(left_out: list[tuple[Path, str]]) -> None:
    """Say what was passed over, a line for each reason."""
    example = {reason: path for path, reason in reversed(left_out)}
    for reason, count in Counter(reason for _, reason in left_out).items():
        more = f" and {count - 1} more" if count > 1 else ""
        log.info("Left out %s%s: %s", example[reason], more, reason)


def refuse(faults: list[str]) -> None:
    """Stop if there are faults, listing every one."""
    if faults:
        raise CovnetError(
            f"{len(faults)} file(s) cannot be used. Repair or remove them:{listing(faults)}"
        )
