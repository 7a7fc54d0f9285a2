"""A user's label table, matched to scans by path or by DICOM tags."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path

import pandas as pd

from covnet.columns import MISSING, plain
from covnet.data.items import Finder, Item, subfolders
from covnet.data.splits import PART_NAMES
from covnet.data.tables.classes import Spellings, is_common_class, spelling
from covnet.data.tables.matching import KEYS, NARROWING, Tags
from covnet.data.tables.sheets import read_sheet
from covnet.errors import CovnetError
from covnet.imaging import Source
from covnet.imaging.identifiers import identifier
from covnet.imaging.names import path_key

_HEADINGS = {
    "label": ["label", "class", "diagnosis"],
    "path": ["path", "file", "file name", "file path", "image", "image name", "folder"],
    "patient": ["patient", "patient id", "subject", "subject id"],
    "part": ["part", "split"],
}
_UNKNOWN_PATIENT = rf"{MISSING}|-*|unknown|anon(ymous|ymi[sz]ed)?"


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
        table, columns, match = self._read()
        everything = find.search(root).sources if match == "path" else find(root)
        tags = Tags(everything, None if match == "path" else match)
        lookup = (
            _by_path([root, self.path.parent], everything, find) if match == "path" else tags.find
        )
        others = {tag: column for tag, column in columns.items() if tag not in ("path", match)}
        if match == "path":  # the patient column then holds the user's own ids
            others.pop("PatientID", None)
        usable = {tag: c for tag, c in others.items() if tags.occur(tag, table[c].tolist())}
        own = {
            name: table.attrs["headings"][name]
            for name in table
            if name not in (*_HEADINGS, *columns)
        }
        missing, spelt = _missing_labels(table.get("label", pd.Series())), Spellings()

        def items_of(row: dict[str, str], where: str) -> list[Item]:
            if not row[columns[match]]:
                raise CovnetError(f"the {match} is empty")
            if self.labelled and row["label"] in missing:
                raise _AbsentError(
                    f"the label is {row['label'] or 'empty'}, which is not a class", "label"
                )
            part = PART_NAMES.get(plain(row.get("part", "")))
            if self.labelled and "part" in row and part is None:
                raise CovnetError(f"the part {row['part']!r} is not train, val or test")
            given = {tag: row[column] for tag, column in usable.items() if row[column]}
            if (candidates := lookup(row[columns[match]])) is None:
                return []
            if not (sources := tags.narrow(candidates, given)):
                # A tag's value identifies a person, so the row number has to do.
                wanted = row["path"] if match == "path" else f"this {' and '.join([match, *given])}"
                raise _AbsentError(f"no usable scan under {root} has {wanted}", "scan")
            unchecked = [tag for tag in others.keys() - {*usable, "PatientID"} if row[others[tag]]]
            if unchecked and sum(source.kind == "dicom" for source in sources) > 1:
                raise CovnetError(
                    f"several studies fit, and no header has the table's {unchecked[0]}"
                )
            patient = row.get("patient", "")
            known = None if re.fullmatch(_UNKNOWN_PATIENT, identifier(patient)) else patient
            label, values = (
                spelt(row.get("label", "")),
                {h: row[str(name)] for name, h in own.items()},
            )
            own_row = partial(
                Item, label=label, patient=known, part=part, columns=values, row=where
            )
            named = row.get("path", "")
            return [own_row(s, in_scan_folder=_is_in_scan(s, named, label)) for s in sources]

        items: dict[Path, Item] = {}
        for number, row in table.iterrows():
            faults, where = len(find.faults), f"{self.path}, row {number}"
            try:
                for item in items_of({str(name): cell for name, cell in row.items()}, where):
                    if _claims(earlier := items.setdefault(item.source.path, item)) != _claims(
                        item
                    ):
                        at = str(earlier.row).rpartition(", ")[2]
                        find.faults.append(f"contradicts {at} about {item.source.path}")
            except _AbsentError as error:
                if self.skip_missing:
                    find.left_out.append((Path(where), f"The table's row has no {error.args[1]}."))
                else:
                    find.faults.append(
                        f"{error.args[0]} (--data.skip_missing=true leaves such rows out)"
                    )
            except CovnetError as error:
                find.faults.append(str(error))
            find.faults[faults:] = [f"{where}: {fault}" for fault in find.faults[faults:]]
        if self.labelled:
            unlisted = (source.path for source in everything if source.path not in items)
            find.left_out += [
                (path, "It has no row with a label in the table.") for path in unlisted
            ]
        return [items[key] for key in sorted(items, key=path_key)]

    def _read(self) -> tuple[pd.DataFrame, dict[str, str], str]:
        """Return the table, its column for `path` and for each DICOM tag, and what to match by."""
        if strangers := sorted(self.headings.keys() - _HEADINGS.keys()):
            raise CovnetError(
                f"data.columns names the path, patient or part, and not {strangers[0]!r}."
            )
        given = (*KEYS, *NARROWING, self.match)
        tags = [tag for tag in given if tag and tag not in ("path", "PatientID")]
        required = {name: [heading] for name, heading in self.headings.items()}
        if self.labelled:
            required.setdefault("label", _HEADINGS["label"])
        optional = {name: own for name, own in _HEADINGS.items() if name != "label"}
        table = read_sheet(self.path, required, optional | {tag: [tag] for tag in tags})
        columns = {"path": "path", **{tag: tag for tag in tags}, "PatientID": "patient"}
        columns = {name: column for name, column in columns.items() if column in table}
        choices = [n for n in ([self.match] if self.match else ["path", *KEYS]) if n in columns]
        if not choices:
            raise CovnetError(
                f"{self.path} has no {self.match or 'path'!r} column. Name its heading with "
                "--data.columns.path, or the DICOM tag that the table has with --data.match."
            )
        return table, columns, choices[0]


class _AbsentError(CovnetError):
    """A row that lacks its scan or its label: the message, and which of the two."""


def _is_in_scan(source: Source, named: str, label: str) -> bool:
    """Say whether a row names the folder of an image, and that is not the folder of a class."""
    name = re.split(r"[/\\]", named.rstrip("/\\"))[-1]
    if source.kind != "image" or identifier(name) == identifier(source.path.name):
        return False
    folder = source.path.parent.name
    return folder.isdigit() or not (is_common_class(folder) or spelling(folder) == spelling(label))


def _claims(item: Item) -> tuple[str | None, ...]:
    return item.label, item.part, identifier(item.patient or "")


def _missing_labels(labels: pd.Series) -> set[str]:
    """Return the labels that stand for none. `NA` and `-` can be one of two real classes."""
    missing = {text for text in set(labels) if re.fullmatch(f"|{MISSING}", identifier(text))}
    classes = {spelling(text) for text in set(labels) - missing}
    doubtful = {"na"} if "+" in classes else {"na", "-"}
    if len(classes - doubtful) > 1:
        missing |= {text for text in set(labels) if spelling(text) in doubtful}
    return missing


def _by_path(
    roots: list[Path], everything: list[Source], find: Finder
) -> Callable[[str], list[Source] | None]:
    """Return a search by a row's path. It gives None if `find` has noted why there is no scan."""
    # The search of the whole tree knows more about who is who than the search of one row.
    by_files = {source.files: source for source in everything}

    @cache
    def in_context(source: Source) -> Source:
        return by_files.get(source.files, source)

    inside = subfolders(roots[0])  # unzipping may have added a level
    bases = [*roots, *(inside if len(inside) == 1 else [])]

    @cache
    def spellings(folder: Path) -> dict[str, list[str]]:
        names = defaultdict(list)
        for path in folder.iterdir() if folder.is_dir() else ():
            names[identifier(path.name)].append(path.name)
        return names

    def on_disk(path: Path) -> Path:
        """Windows, macOS and spreadsheets all respell names."""
        if path.exists() or path == path.parent:
            return path
        folder = on_disk(path.parent)
        names = spellings(folder).get(identifier(path.name), [])
        return folder / (names[0] if len(names) == 1 else path.name)

    def lookup(text: str) -> list[Source] | None:
        paths = (on_disk(Path(os.path.normpath(base / text.replace("\\", "/")))) for base in bases)
        if (path := next(filter(Path.exists, paths), None)) is None:
            return []
        sources = list(map(in_context, find(path)))
        return None if not sources and find.search(path).failed else sources

    return lookup
