"""A user's label table, matched to scans by path or by DICOM tags."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path

import pandas as pd

from covnet.columns import MISSING, content, plain
from covnet.data.exclusions import Reason
from covnet.data.given_masks import attach_masks, without_masks
from covnet.data.items import Finder, Item, subfolders
from covnet.data.splits import PART_NAMES
from covnet.data.tables.classes import Spellings, is_common_class, spelling
from covnet.data.tables.matching import KEYS, NARROWING, Tags
from covnet.data.tables.sheets import read_sheet
from covnet.errors import CovnetError
from covnet.imaging import Source
from covnet.imaging.formats import IMAGE_SUFFIXES
from covnet.imaging.identifiers import identifier
from covnet.imaging.names import path_key

_HEADINGS = {
    "label": ["label", "class", "diagnosis"],
    "path": ["path", "file", "file name", "file path", "image", "image name", "folder"],
    "patient": ["patient", "patient id", "subject", "subject id"],
    "part": ["part", "split"],
}
_UNKNOWN_PATIENT = rf"{MISSING}|-*|unknown|anon(ymous|ymi[sz]ed)?"
_SKIP_MISSING = "(--data.skip_missing=true leaves such rows out)"

Row = Mapping[str, str]


@dataclass(frozen=True)
class LabelTable:
    """A table with a row for each file, folder or DICOM study.

    Attributes:
        path: The file.
        match: `path` or a DICOM keyword. By default, the first that the table has a column for.
        headings: The heading of the `label`, `path`, `patient` or `part`, if it is an unusual one.
        skip_missing: Leave out rows without a scan or a label, in place of refusing them.
        labelled: Whether it has labels at all.
    """

    path: Path
    match: str | None = None
    headings: Mapping[str, str] = field(default_factory=dict)
    skip_missing: bool = False
    labelled: bool = True

    def items(self, root: Path, find: Finder) -> list[Item]:
        """Return the scans that the table describes, in file order. Its paths start at `root`."""
        rows = _Rows(self, root, find)
        items: dict[Path, Item] = {}
        unlabelled: dict[Path, Item] = {}
        first_rows: dict[Path, Hashable] = {}
        for number, cells in rows.table.iterrows():
            row = {str(name): cell for name, cell in cells.items()}
            earlier_faults, where = len(find.faults), f"{self.path}, row {number}"
            try:
                if rows.lacks_label(row):
                    unlabelled |= {item.source.path: item for item in rows.unlabelled(row, where)}
                else:
                    for item in rows.labelled(row, where, rows.ambiguous.get(number, {})):
                        path = item.source.path
                        first_row = first_rows.setdefault(path, number)
                        items[path] = (
                            _joined(items[path], item, first_row) if path in items else item
                        )
            except CovnetError as error:
                find.faults.append(str(error))
            new_faults = find.faults[earlier_faults:]
            find.faults[earlier_faults:] = [f"{where}: {fault}" for fault in new_faults]
        if self.labelled:
            for item in without_masks(attach_masks([Item(scan, "") for scan in rows.scans])):
                if item.source.path not in items and item.source.path not in unlabelled:
                    find.omit(item, Reason.NO_ROW, "It has no row with a label in the table.")
        for path, item in unlabelled.items():
            if path not in items:
                find.omit(item, Reason.NO_LABEL, "The table's row has no label.")
        find.left_out[:] = [note for note in find.left_out if not _is_same(note[0], self.path)]
        return [items[path] for path in sorted(items, key=path_key)]

    def read(self) -> tuple[pd.DataFrame, dict[str, str], str]:
        """Return the table, its column for `path` and for each DICOM tag, and what to match by."""
        if unknown := sorted(self.headings.keys() - _HEADINGS.keys()):
            raise CovnetError(
                f"data.columns names the path, patient or part, and not {unknown[0]!r}."
            )
        keywords = (*KEYS, *NARROWING, self.match)
        tags = [tag for tag in keywords if tag and tag not in ("path", "PatientID")]
        required = {name: [heading] for name, heading in self.headings.items()}
        if self.labelled:
            required.setdefault("label", _HEADINGS["label"])
        optional = {name: headings for name, headings in _HEADINGS.items() if name != "label"}
        table = read_sheet(self.path, required, optional | {tag: [tag] for tag in tags})
        columns = {"path": "path", **{tag: tag for tag in tags}, "PatientID": "patient"}
        columns = {name: column for name, column in columns.items() if column in table}
        candidates = [self.match] if self.match else ["path", *KEYS]
        if (match := next((name for name in candidates if name in columns), None)) is None:
            raise CovnetError(
                f"{self.path} has no {self.match or 'path'!r} column. {self.advice_on_matching}"
            )
        return table, columns, match

    @property
    def advice_on_matching(self) -> str:
        """What to do if the rows cannot find their scans. Only a dataset has settings for that."""
        settings = ", or name it with --data.columns.path, or name a DICOM tag with --data.match"
        return f"Give the column of files the heading 'path'{settings * self.labelled}."


class _Rows:
    """Turns the rows of a label table into items.

    Attributes:
        table: The cells.
        ambiguous: For each row number, the messages about its numbers that have two readings.
        scans: All scans under the root.
    """

    def __init__(self, settings: LabelTable, root: Path, find: Finder) -> None:
        self._settings, self._root, self._find = settings, root, find
        self.table, columns, self._match = settings.read()
        self.ambiguous = self.table.attrs.pop("ambiguous")
        headings: dict[str, str] = self.table.attrs.pop("headings")
        by_path = self._match == "path"
        self.scans = find.search(root).sources if by_path else find(root)
        self._tags = Tags(self.scans, None if by_path else self._match)
        if not (by_path or self._tags.has_key):
            raise CovnetError(
                f"{settings.path} is matched by the DICOM tag {self._match}, and no scan has one. "
                f"{settings.advice_on_matching}"
            )
        self._by_path = _by_path([root, settings.path.parent], self.scans)
        self._key_column = columns[self._match]
        # Beside paths, the patient column holds the user's own ids, and not those of the headers.
        no_tags = ("path", self._match, *(["PatientID"] if by_path else []))
        self._tag_columns = {tag: name for tag, name in columns.items() if tag not in no_tags}
        self._tags_in_headers = [
            tag
            for tag, name in self._tag_columns.items()
            if self._tags.occur(tag, self.table[name].tolist())
        ]
        for_finding = {self._key_column, "path", *self._tag_columns.values()}
        self._cell_headings = {
            str(name): headings[str(name)] for name in self.table if name not in for_finding
        }
        self._other_headings = {
            name: heading for name, heading in self._cell_headings.items() if name not in _HEADINGS
        }
        self._missing_labels = _missing_labels(self.table.get("label", pd.Series()))
        self._has_ids = any(self.table.get("patient", ()))
        self._first_spelling = Spellings()

    def lacks_label(self, row: Row) -> bool:
        """Say whether a row that names a scan should have a label, and has none."""
        is_missing = self._settings.labelled and row["label"] in self._missing_labels
        return is_missing and bool(row[self._key_column])

    def unlabelled(self, row: Row, where: str) -> list[Item]:
        """Return the items of a row without a label, only so that they can be counted."""
        if not self._settings.skip_missing:
            raise CovnetError(
                f"the label is {row['label'] or 'empty'}, which is not a class {_SKIP_MISSING}"
            )
        try:
            # These scans are not used, so their faults go to a finder that nobody reads.
            sources = self._sources(row, Finder(self._find.search))
        except CovnetError:
            sources = None
        return [self._item(source, row, "", where) for source in sources or [_absent(row, where)]]

    def labelled(self, row: Row, where: str, ambiguous: Mapping[str, str]) -> list[Item]:
        """Return an item for each scan of a row."""
        if not row[self._key_column]:
            raise CovnetError(f"the {self._match} is empty")
        if self._settings.labelled and "part" in row and plain(row["part"]) not in PART_NAMES:
            raise CovnetError(f"the part {row['part']!r} is not train, val or test")
        if (sources := self._sources(row, self._find)) is None:
            return []
        if sources:
            label = self._first_spelling(row.get("label", ""))
            items = (self._item(source, row, label, where) for source in sources)
            return [replace(item, ambiguous=ambiguous) for item in items]
        if not self._settings.skip_missing:
            # A tag's value identifies a person, so the message names only the tag.
            tags = " and ".join([self._match, *self._narrowing_tags(row)])
            wanted = row["path"] if self._match == "path" else f"this {tags}"
            raise CovnetError(f"no usable scan under {self._root} has {wanted} {_SKIP_MISSING}")
        item = self._item(_absent(row, where), row, row.get("label", ""), where)
        self._find.omit(item, Reason.NO_SCAN, "The table's row has no scan.")
        return []

    def _narrowing_tags(self, row: Row) -> dict[str, str]:
        cells = {tag: row[self._tag_columns[tag]] for tag in self._tags_in_headers}
        return {tag: cell for tag, cell in cells.items() if cell}

    def _sources(self, row: Row, find: Finder) -> list[Source] | None:
        """Return the scans of a row, or None if `find` has noted why they cannot be read."""
        key = row[self._key_column]
        candidates = self._by_path(key, find) if self._match == "path" else self._tags.find(key)
        if candidates is None:
            return None
        sources = self._tags.narrow(candidates, self._narrowing_tags(row))
        unchecked = [
            tag
            for tag, name in self._tag_columns.items()
            if row[name] and tag not in (*self._tags_in_headers, "PatientID")
        ]
        if unchecked and sum(source.kind == "dicom" for source in sources) > 1:
            raise CovnetError(f"several studies fit, and no header has the table's {unchecked[0]}")
        return sources

    def _item(self, source: Source, row: Row, label: str, where: str) -> Item:
        patient = row.get("patient", "")
        return Item(
            source,
            label,
            patient=None if re.fullmatch(_UNKNOWN_PATIENT, identifier(patient)) else patient,
            part=PART_NAMES.get(plain(row.get("part", ""))),
            columns={heading: row[name] for name, heading in self._other_headings.items()},
            cells={heading: row[name] for name, heading in self._cell_headings.items()},
            in_scan_folder=bool(source.files) and _is_in_scan(source, row.get("path", ""), label),
            row=where,
            has_empty_id=self._has_ids and not patient,
        )


def _is_same(path: Path, other: Path) -> bool:
    return path.name == other.name and path.resolve() == other.resolve()


def _absent(row: Row, where: str) -> Source:
    """Return a source without files for a row that has no scan, so that the row can be counted."""
    is_image = row.get("path", "").lower().endswith(IMAGE_SUFFIXES)
    return Source(Path(where), "image" if is_image else "nifti", ())


def _joined(earlier: Item, later: Item, first_row: Hashable) -> Item:
    """Join two rows of one scan. A column in which they disagree is refused only if it is used."""
    contradiction = f"contradicts row {first_row} about {later.source.path}"
    if _claims(earlier) != _claims(later):
        raise CovnetError(contradiction)
    ambiguous = {
        heading: f"{later.row} {contradiction} in the column {heading!r}. Keep one of the values."
        for heading, text in later.columns.items()
        if len({content(text), content(earlier.columns[heading])} - {""}) > 1
    }

    def filled(cells: Row, others: Row) -> Row:
        return {name: others[name] if content(text) == "" else text for name, text in cells.items()}

    return replace(
        earlier,
        columns=filled(earlier.columns, later.columns),
        cells=filled(earlier.cells, later.cells),
        ambiguous={**ambiguous, **later.ambiguous, **earlier.ambiguous},
    )


def _claims(item: Item) -> tuple[str | None, ...]:
    """Return what two rows for one scan must agree on."""
    return item.label, item.part, identifier(item.patient or "")


def _is_in_scan(source: Source, row_path: str, label: str) -> bool:
    """Say whether a row names the folder of an image, and that is not the folder of a class."""
    name = re.split(r"[/\\]", row_path.rstrip("/\\"))[-1]
    if source.kind != "image" or identifier(name) == identifier(source.path.name):
        return False
    folder = source.path.parent.name
    return folder.isdigit() or not (is_common_class(folder) or spelling(folder) == spelling(label))


def _missing_labels(labels: pd.Series) -> set[str]:
    """Return the cells that mean "no label". `NA` and `-` can also be one of two real classes."""
    missing = {text for text in set(labels) if re.fullmatch(f"|{MISSING}", identifier(text))}
    classes = {spelling(text) for text in set(labels) - missing}
    doubtful = {"na"} if "+" in classes else {"na", "-"}
    if len(classes - doubtful) > 1:
        missing |= {text for text in set(labels) if spelling(text) in doubtful}
    return missing


def _by_path(
    roots: list[Path], scans: list[Source]
) -> Callable[[str, Finder], list[Source] | None]:
    """Return a search by a row's path. It gives None if the finder has noted why there is none."""
    # The search of the whole tree has seen all DICOM ids, so its patients are the ones to use.
    by_files = {source.files: source for source in scans}

    @cache
    def from_whole_tree(source: Source) -> Source:
        return by_files.get(source.files, source)

    inside = subfolders(roots[0])  # Unzipping may have added a level.
    bases = [*roots, *(inside if len(inside) == 1 else [])]

    @cache
    def spellings(folder: Path) -> dict[str, list[str]]:
        names = defaultdict(list)
        for path in folder.iterdir() if folder.is_dir() else ():
            names[identifier(path.name)].append(path.name)
        return names

    def on_disk(path: Path) -> Path:
        """Find a path whose letter case or accents Windows, macOS or a spreadsheet has changed."""
        if path.exists() or path == path.parent:
            return path
        folder = on_disk(path.parent)
        names = spellings(folder).get(identifier(path.name), [])
        return folder / (names[0] if len(names) == 1 else path.name)

    def lookup(text: str, find: Finder) -> list[Source] | None:
        paths = (on_disk(Path(os.path.normpath(base / text.replace("\\", "/")))) for base in bases)
        if (path := next(filter(Path.exists, paths), None)) is None:
            return []
        sources = list(map(from_whole_tree, find(path)))
        return None if not sources and find.search(path).failed else sources

    return lookup
