"""A user's label table, matched to scans by path or by a DICOM tag."""

import logging
import os
from collections import defaultdict
from collections.abc import Callable
from functools import cache
from pathlib import Path

import pandas as pd

from covnet.data.classes import Spellings
from covnet.data.items import Finder, Item
from covnet.data.sheets import caseless, plain, read_sheet
from covnet.data.splits import PART_NAMES
from covnet.errors import CovnetError
from covnet.imaging import Source, find_scans, natural_key

log = logging.getLogger(__name__)

_LABEL = {"label": ["label", "class", "diagnosis"]}
_OPTIONAL = {
    "path": ["path", "file", "file name", "file path", "image", "image name", "folder"],
    "patient": ["patient", "patient id", "subject", "subject id"],
    "part": ["part", "split"],
}
_TAGS = ("SeriesInstanceUID", "StudyInstanceUID", "AccessionNumber")  # the most exact first


def labelled_items(root: Path, path: Path, match: str | None, find: Finder) -> list[Item]:
    """Return the scans that a table labels, in file order.

    Args:
        root: The folder that the table's paths start from.
        path: The table.
        match: `path` or a DICOM keyword. By default, the first that the table has a column for.
        find: Collects the faults.
    """
    table, match = _read(path, match)
    if match == "path":
        everything = find_scans(root).sources
        lookup = _by_path(root, find)
    else:
        everything = find(root)
        lookup = _by_tag(everything, match)
    spelt = Spellings()
    items: dict[Path, tuple[Item, object]] = {}
    for number, row in table.iterrows():
        where = f"{path}, row {number}"
        if empty := [column for column in ("key", "label") if not row[column]]:
            find.faults.append(f"{where}: the {match if 'key' in empty else 'label'} is empty")
            continue
        part = PART_NAMES.get(plain(row.get("part", "")))
        if "part" in table and part is None:
            find.faults.append(f"{where}: the part {row['part']!r} is not train, val or test")
        label = spelt(row["label"])
        faults = len(find.faults)
        sources = lookup(row["key"])
        find.faults[faults:] = [f"{where}: {fault}" for fault in find.faults[faults:]]
        if not sources and len(find.faults) == faults:
            # A tag's value identifies a person, so the row number has to do.
            find.faults.append(f"{where}: no usable scan under {root} has this {match}")
        for source in sources:
            item = Item(source, label, row.get("patient") or None, part)
            earlier, earlier_row = items.setdefault(source.path, (item, number))
            same_patient = caseless(earlier.patient or "") == caseless(item.patient or "")
            if (earlier.label, earlier.part) != (label, part) or not same_patient:
                find.faults.append(f"{where}: contradicts row {earlier_row} about {source.path}")
    if unlisted := [source.path for source in everything if source.path not in items]:
        log.info(
            "Left out %d scan(s) with no row in %s, such as %s", len(unlisted), path, unlisted[0]
        )
    return [items[key][0] for key in sorted(items, key=lambda p: tuple(map(natural_key, p.parts)))]


def _read(path: Path, match: str | None) -> tuple[pd.DataFrame, str]:
    """Read the table, with the column to match by copied to `key`."""
    tags = _TAGS if match in (None, "path", "PatientID") else (str(match),)
    table = read_sheet(path, _LABEL, {**_OPTIONAL, **{tag: [tag] for tag in tags}})
    columns = {"path": "path", **{tag: tag for tag in tags}, "PatientID": "patient"}
    choices = [name for name in columns if columns[name] in table and match in (None, name)]
    if not choices:
        raise CovnetError(
            f"{path} has no {match or 'path'!r} column. Add one, or name the DICOM tag that it "
            "has a column for with --data.match."
        )
    return table.assign(key=table[columns[choices[0]]]), choices[0]


def _by_path(root: Path, find: Finder) -> Callable[[str], list[Source]]:
    @cache
    def entries(folder: Path) -> list[str]:
        return [path.name for path in folder.iterdir()] if folder.is_dir() else []

    def on_disk(path: Path) -> Path:
        """Tables made on Windows and macOS spell names in any case."""
        if path.exists() or path == path.parent:
            return path
        folder = on_disk(path.parent)
        names = [name for name in entries(folder) if caseless(name) == caseless(path.name)]
        return folder / (names[0] if len(names) == 1 else path.name)

    def lookup(text: str) -> list[Source]:
        return find(on_disk(Path(os.path.normpath(root / text.replace("\\", "/")))))

    return lookup


def _by_tag(sources: list[Source], keyword: str) -> Callable[[str], list[Source]]:
    tagged = defaultdict(list)
    for source in sources:
        if value := source.tag(keyword):
            tagged[value.strip()].append(source)
    if not tagged:
        raise CovnetError(
            f"The table is matched by the DICOM tag {keyword}, and no scan has one. "
            "Give the table a 'path' column, or check --data.match."
        )
    return lambda value: tagged[value]
