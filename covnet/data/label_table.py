"""A user's label table, matched to scans by path or by DICOM tags."""

import os
import re
from collections.abc import Callable
from functools import cache
from pathlib import Path

import pandas as pd

from covnet.data.classes import Spellings, spelling
from covnet.data.items import Finder, Item
from covnet.data.sheets import plain, read_sheet
from covnet.data.splits import PART_NAMES
from covnet.data.tags import KEYS, NARROWING, Tags
from covnet.errors import CovnetError
from covnet.imaging import Source, find_scans, natural_key
from covnet.imaging.identifiers import identifier

_LABEL = {"label": ["label", "class", "diagnosis"]}
_OPTIONAL = {
    "path": ["path", "file", "file name", "file path", "image", "image name", "folder"],
    "patient": ["patient", "patient id", "subject", "subject id"],
    "part": ["part", "split"],
}
# A formula's error in any language: #N/A, #NV, #DIV/0!, #WERT!, Err:502.
_ERROR = r"#[^\W\d_][^#]*|#¡.*|#¿.*|#+|err:\d+"
_MISSING = rf"{_ERROR}|n/a|n\.a\.|nan|null|<na>|\?+"
_UNKNOWN_PATIENT = rf"{_MISSING}|-*|unknown|anon(ymous|ymi[sz]ed)?"


def labelled_items(root: Path, path: Path, match: str | None, find: Finder) -> list[Item]:
    """Return the scans that a table labels, in file order.

    Args:
        root: The folder that the table's paths start from.
        path: The table.
        match: `path` or a DICOM keyword. By default, the first that the table has a column for.
        find: Collects the faults.
    """
    table, columns, match = _read(path, match)
    everything = find_scans(root).sources if match == "path" else find(root)
    tags = Tags(everything, None if match == "path" else match)
    lookup = _by_path(root, everything, find) if match == "path" else tags.find
    others = {tag: column for tag, column in columns.items() if tag not in ("path", match)}
    if match == "path":  # the patient column then holds the user's own ids
        others.pop("PatientID", None)
    usable = {tag: c for tag, c in others.items() if tags.occur(tag, table[c].tolist())}
    own_columns = [name for name in table if name not in (*_LABEL, *_OPTIONAL, *columns)]
    missing, spelt = _missing_labels(table["label"]), Spellings()

    def items_of(row: dict[str, str]) -> list[Item]:
        if not row[columns[match]]:
            raise CovnetError(f"the {match} is empty")
        if row["label"] in missing:
            raise CovnetError(f"the label is {row['label'] or 'empty'}, which is not a class")
        part = PART_NAMES.get(plain(row.get("part", "")))
        if "part" in row and part is None:
            raise CovnetError(f"the part {row['part']!r} is not train, val or test")
        given = {tag: row[column] for tag, column in usable.items() if row[column]}
        sources = tags.narrow(lookup(row[columns[match]]), given)
        unchecked = [tag for tag in others.keys() - {*usable, "PatientID"} if row[others[tag]]]
        if unchecked and sum(source.kind == "dicom" for source in sources) > 1:
            raise CovnetError(f"several studies fit, and no header has the table's {unchecked[0]}")
        patient = row.get("patient", "")
        known = None if re.fullmatch(_UNKNOWN_PATIENT, identifier(patient)) else patient
        values = {str(name): row[str(name)] for name in own_columns}
        return [
            Item(source, spelt(row["label"]), known, part, columns=values) for source in sources
        ]

    items: dict[Path, tuple[Item, int]] = {}
    for number, row in table.iterrows():
        faults, found = len(find.faults), []
        try:
            found = items_of({str(name): cell for name, cell in row.items()})
        except CovnetError as error:
            find.faults.append(str(error))
        if not found and len(find.faults) == faults:
            # A tag's value identifies a person, so the row number has to do.
            find.faults.append(f"no usable scan under {root} has this {match}")
        for item in found:
            earlier, at = items.setdefault(item.source.path, (item, int(str(number))))
            if _claims(earlier) != _claims(item):
                find.faults.append(f"contradicts row {at} about {item.source.path}")
        find.faults[faults:] = [f"{path}, row {number}: {fault}" for fault in find.faults[faults:]]
    for source in everything:
        if source.path not in items:
            find.left_out.append((source.path, f"It has no row in {path.name}."))
    return [items[key][0] for key in sorted(items, key=lambda p: tuple(map(natural_key, p.parts)))]


def _claims(item: Item) -> tuple[str | None, ...]:
    return item.label, item.part, identifier(item.patient or "")


def _missing_labels(labels: pd.Series) -> set[str]:
    """Return the labels that stand for none. `NA` and `-` can be one of two real classes."""
    missing = {text for text in set(labels) if re.fullmatch(f"|{_MISSING}", identifier(text))}
    classes = {spelling(text) for text in set(labels) - missing}
    doubtful = {"na"} if "+" in classes else {"na", "-"}
    if len(classes - doubtful) > 1:
        missing |= {text for text in set(labels) if spelling(text) in doubtful}
    return missing


def _read(path: Path, match: str | None) -> tuple[pd.DataFrame, dict[str, str], str]:
    """Return the table, its column for `path` and for each DICOM tag, and what to match by."""
    tags = [tag for tag in (*KEYS, *NARROWING, match) if tag and tag not in ("path", "PatientID")]
    table = read_sheet(path, _LABEL, {**_OPTIONAL, **{tag: [tag] for tag in tags}})
    columns = {"path": "path", **{tag: tag for tag in tags}, "PatientID": "patient"}
    columns = {name: column for name, column in columns.items() if column in table}
    choices = [name for name in ([match] if match else ["path", *KEYS]) if name in columns]
    if not choices:
        raise CovnetError(
            f"{path} has no {match or 'path'!r} column. Add one, or name the DICOM tag that it "
            "has a column for with --data.match."
        )
    return table, columns, choices[0]


def _by_path(root: Path, everything: list[Source], find: Finder) -> Callable[[str], list[Source]]:
    # The search of the whole tree knows more about who is who than the search of one row.
    in_context = {source.files: source for source in everything}

    @cache
    def entries(folder: Path) -> list[tuple[str, str]]:
        return [(identifier(p.name), p.name) for p in folder.iterdir()] if folder.is_dir() else []

    def on_disk(path: Path) -> Path:
        """Windows, macOS and spreadsheets all respell names."""
        if path.exists() or path == path.parent:
            return path
        folder, wanted = on_disk(path.parent), identifier(path.name)
        names = [name for spelt, name in entries(folder) if spelt == wanted]
        return folder / (names[0] if len(names) == 1 else path.name)

    def lookup(text: str) -> list[Source]:
        found = find(on_disk(Path(os.path.normpath(root / text.replace("\\", "/")))))
        return [in_context.get(source.files, source) for source in found]

    return lookup
