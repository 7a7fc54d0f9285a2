"""A user's own scans, labelled by class folders or by a table."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from covnet.data.classes import Spellings, is_common_class
from covnet.data.items import Finder, Item, subfolders
from covnet.data.label_table import labelled_items
from covnet.data.module import SliceData
from covnet.data.splits import part_folders
from covnet.errors import CovnetError


@dataclass(eq=False)
class Folder(SliceData):
    """Pictures, NIfTI volumes or DICOM series under `root`.

    Args:
        labels: A CSV or Excel table with `path`, `label` and, if known, `patient`. By default
            `labels.csv` or `labels.xlsx` in the root; without one, each folder is a class.
        match: How the table's rows find their scans: `path`, or a DICOM keyword such as
            `PatientID`. By default, by the columns that the table has.
        patient_folders: Take the folders inside a class folder as patients.
    """

    labels: str | None = None
    match: str | None = None
    patient_folders: bool = True

    title = "your own scans"

    def list_items(self, root: Path, find: Finder) -> Iterable[Item]:
        """List by the table if there is one, or else by folders."""
        if self.labels is not None:
            table = Path(self.labels).expanduser()
            return labelled_items(root, table if table.exists() else root / table, self.match, find)
        base = root
        while not (tables := _tables(base)) and _is_wrapper(base):
            base = subfolders(base)[0]
        if len(tables) > 1:
            raise CovnetError(f"{base} holds two label tables. Choose one with --data.labels.")
        if tables:
            return labelled_items(base, tables[0], self.match, find)
        return self._by_folders(base, find)

    def _by_folders(self, base: Path, find: Finder) -> Iterator[Item]:
        parts = part_folders(base)
        classes = {
            folder: part
            for top, part in (parts or {base: None}).items()
            for folder in subfolders(top)
        }
        if not classes:
            raise CovnetError(
                f"{base} has no class folders. Put each class in a folder of its own, or give a "
                "table with --data.labels=labels.csv."
            )
        # A lone folder inside a class is what unzipping leaves, not a patient.
        by_patient = {f for f in classes if self.patient_folders and len(subfolders(f)) > 1}
        members: dict[Path, list[Item]] = {folder: [] for folder in classes}
        spelt = Spellings()
        for source in find(base):
            folder = next((f for f in (source.path, *source.path.parents) if f in classes), None)
            if folder is None:
                find.faults.append(f"{source.path}: lies outside the class folders")
                continue
            inner = source.path.relative_to(folder).parts
            named = len(inner) > 1 and folder in by_patient and not source.patient
            members[folder].append(
                Item(source, spelt(folder.name), inner[0] if named else None, classes[folder])
            )
        for folder, items in members.items():
            if not items and not any(str(folder) in fault for fault in find.faults):
                raise CovnetError(f"The class folder {folder} holds no scans. Fill or remove it.")
            yield from items


def _tables(folder: Path) -> list[Path]:
    return [path for path in folder.iterdir() if path.name.lower() in ("labels.csv", "labels.xlsx")]


def _is_wrapper(folder: Path) -> bool:
    """Say whether a folder only wraps the dataset's own, as unzipping leaves it."""
    inside = subfolders(folder)
    if len(inside) != 1:
        return False
    names = [path.name for path in subfolders(inside[0])]
    lone_class = is_common_class(inside[0].name) and not any(map(is_common_class, names))
    return bool(_tables(inside[0]) or (names and not lone_class))
