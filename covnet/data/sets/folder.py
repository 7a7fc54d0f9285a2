"""A user's own scans, labelled by class folders or by a table."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from covnet.data.given_masks import attach_masks
from covnet.data.items import Finder, Item, report, subfolders
from covnet.data.module import SliceData
from covnet.data.patients import folders
from covnet.data.patients.id_columns import check_no_ids_are_ignored
from covnet.data.splits import part_folders
from covnet.data.tables.classes import Spellings, is_common_class
from covnet.data.tables.labels import LabelTable
from covnet.errors import CovnetError


@dataclass(eq=False)
class Folder(SliceData):
    """Images, volumes or DICOM series under `root`.

    Args:
        labels: A CSV or Excel table with `path`, `label` and, if known, `patient`. By default
            `labels.csv` or `labels.xlsx` in the root; without one, each folder is a class.
        target: The heading of the column that is the label, if it is not `label`, `class` or
            `diagnosis`.
        columns: The headings of the `path`, `patient` and `part`, if they are unusual ones.
        skip_missing: Leave out the table's rows without a scan or a label, in place of stopping.
        match: How the table's rows find their scans: `path`, or a DICOM keyword such as
            `PatientID`. By default, by the columns that the table has.
        patient_folders: Whether the folders inside a class folder are patients. It can also name
            the levels, such as `site/patient`; `number` is a patient who is numbered within
            the folder above.
    """

    labels: str | None = None
    target: str | None = None
    columns: dict[str, str] = field(default_factory=dict)
    skip_missing: bool = False
    match: str | None = None
    patient_folders: bool | str = True

    title = "your own scans"

    def list_items(self, root: Path, find: Finder) -> Iterable[Item]:
        """List by the table if there is one, or else by folders."""
        base, table = self._base_and_table()
        if table is None:
            for name in ("target", "columns", "match", "skip_missing"):
                if getattr(self, name):
                    raise CovnetError(f"data.{name} needs a table. Give --data.labels.")
            for unused in (path for path in base.iterdir() if path.suffix in (".csv", ".xlsx")):
                advice = f"If it has the labels, pass --data.labels={unused.name}."
                report("The classes are folders, and not those of", [(unused, advice)])
            return attach_masks(list(_by_folders(base, find)))
        headings = self.columns | ({"label": self.target} if self.target else {})
        return attach_masks(
            LabelTable(table, self.match, headings, self.skip_missing).items(base, find)
        )

    def identify(self, items: Sequence[Item]) -> list[Item]:
        """Add what the folders say about who is who."""
        base, table = self._base_and_table()
        if table:
            items = folders.beside_a_table(items, base, self.patient_folders)
            if self.protocol == "patient":
                check_no_ids_are_ignored(items)
            return items
        classes = _class_folders(base)
        placed = [(item, _class_folder(item.source.path, classes) or base) for item in items]
        return folders.in_class_folders(placed, self.patient_folders)

    def _base_and_table(self) -> tuple[Path, Path | None]:
        base = self.location
        if self.labels is not None:
            table = Path(self.labels).expanduser()
            return base, table if table.exists() else base / table
        while not (tables := _tables(base)) and _is_wrapper(base):
            base = subfolders(base)[0]
        if len(tables) > 1:
            raise CovnetError(f"{base} holds two label tables. Choose one with --data.labels.")
        return base, tables[0] if tables else None


def _class_folders(base: Path) -> dict[Path, str | None]:
    """Return each class folder with its part."""
    tops = part_folders(base) or {base: None}
    return {folder: part for top, part in tops.items() for folder in subfolders(top)}


def _class_folder(path: Path, classes: dict[Path, str | None]) -> Path | None:
    return next((folder for folder in (path, *path.parents) if folder in classes), None)


def _by_folders(base: Path, find: Finder) -> Iterator[Item]:
    if not (classes := _class_folders(base)):
        raise CovnetError(
            f"{base} has no class folders. Put each class in a folder of its own, or give a "
            "table with --data.labels=labels.csv."
        )
    members: dict[Path, list[Item]] = {folder: [] for folder in classes}
    first_spelling = Spellings()
    for source in find(base):
        if folder := _class_folder(source.path, classes):
            members[folder].append(Item(source, first_spelling(folder.name), None, classes[folder]))
        else:
            find.faults.append(f"{source.path}: lies outside the class folders")
    unreadable = [path for path, _ in find.search(base).failed]
    for folder, items in members.items():
        if not items and not any(path.is_relative_to(folder) for path in unreadable):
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
