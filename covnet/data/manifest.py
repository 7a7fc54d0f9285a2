"""The manifest: a row per slice with its file, index, scan, patient and label."""

import hashlib
import json
import os
from collections.abc import Hashable, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.cluster.hierarchy import DisjointSet

from covnet.data.items import Item
from covnet.data.patients import SIGNATURE_BYTES, infer_patients
from covnet.data.store import VERSION, Decoded, SliceStore
from covnet.errors import CovnetError, listing
from covnet.storage.cache import digest

ROW_COLUMNS = ["path", "slice", "scan", "patient", "label"]
SPLIT_COLUMNS = [*ROW_COLUMNS, "part", "fingerprint"]


def relative_path(item: Item, root: Path) -> str:
    """Return the path under which an item appears in tables."""
    return Path(os.path.relpath(item.source.path, root)).as_posix()


def slice_rows(items: Sequence[Item], decoded: Sequence[Decoded], root: Path) -> pd.DataFrame:
    """Return the manifest without scans and patients. `item` indexes the dataset's items."""
    rows = []
    for number, (item, known) in enumerate(zip(items, decoded, strict=True)):
        path = relative_path(item, root)
        for index, fingerprint in enumerate(known.fingerprints):
            rows.append(
                (path, index, item.label, item.part, fingerprint, number, known.open[index])
            )
    return pd.DataFrame(
        rows, columns=["path", "slice", "label", "part", "fingerprint", "item", "open"]
    )


def has_patient(item: Item) -> bool:
    """Say whether the dataset or a header tells whose an item is."""
    return bool(item.patient or item.source.patient)


def name_patients(store: SliceStore, decoded: Sequence[Decoded], *, by_label: bool) -> list[str]:
    """Return each item's patient, joining all that ids, headers, likeness or equal pixels link.

    A patient keeps the dataset's id unless a DICOM header is involved. Pseudonyms count up in file
    order: a hash of the id could be reversed by trying every id.

    Args:
        store: The items.
        decoded: What reading them gave.
        by_label: Join duplicates only where their labels agree.
    """
    items = store.items
    inferred = _infer(store) if not all(map(has_patient, items)) else None
    # An export that gives everybody one id says less than a table that tells them apart.
    one_header = len({item.source.patient for item in items}) == 1
    people = DisjointSet(range(len(items)))
    first_with: dict[Hashable, int] = {}
    for number, (item, known) in enumerate(zip(items, decoded, strict=True)):
        pixels = (*known.fingerprints, item.label if by_label else None)
        links = {
            "id": item.patient and item.patient.casefold(),
            "header": None if one_header and item.patient else item.source.patient,
            "pixels": None if known.blank else pixels,
            "likeness": None if inferred is None else inferred[number],
        }
        for link in links.items():
            if link[1] is not None:
                people.merge(number, first_with.setdefault(link, number))
    taken = {item.patient for item in items}
    names = [""] * len(items)
    for count, members in enumerate(sorted(map(sorted, people.subsets())), 1):
        group = [items[number] for number in members]
        name = next((item.patient for item in group if item.patient), None)
        if name is None or any(item.source.kind == "dicom" for item in group):
            name = f"{'patient' if has_patient(group[0]) else 'inferred'}-{count:04}"
            while name in taken:
                name += "x"
        for number in members:
            names[number] = name
    return names


def _infer(store: SliceStore) -> list[int | None]:
    """Group the items by likeness. Only groups with an item of unknown patient are kept."""
    signatures = np.empty((len(store.items), SIGNATURE_BYTES), np.uint8)
    for number in range(len(store.items)):
        signatures[number] = store.signature(number)
    # File order says nothing about whole scans, so each stands in a folder of its own.
    sources = [item.source for item in store.items]
    folders = [str(s.path.parent if s.kind == "picture" else s.path) for s in sources]
    # Each fold of a cross-validation asks again.
    key = digest(VERSION, hashlib.sha256(signatures.data).hexdigest(), folders)
    if known := store.cache.get("sources", key):
        groups = json.loads(bytes(known))
    else:
        groups = infer_patients(signatures, folders).tolist()
        store.cache.put("sources", key, json.dumps(groups).encode())
    unknown = {g for g, item in zip(groups, store.items, strict=True) if not has_patient(item)}
    return [group if group in unknown else None for group in groups]


def with_patients(rows: pd.DataFrame, items: Sequence[Item], names: list[str]) -> pd.DataFrame:
    """Add patients and scans. A scan is a volume, or a patient's loose pictures of one label."""
    patient = pd.Series(np.array(names, object)[rows["item"]], rows.index, dtype=str)
    loose = np.array([item.source.kind == "picture" for item in items])[rows["item"]]
    scan = (patient + "/" + rows["label"]).where(loose, rows["path"])
    return rows.assign(patient=patient, scan=scan)


def rejoin(rows: pd.DataFrame, split: pd.DataFrame) -> pd.DataFrame:
    """Return a stored split's rows with their items, if the data is still what it was."""
    if missing := [column for column in SPLIT_COLUMNS if column not in split]:
        raise CovnetError(f"The run's split.csv lacks {', '.join(missing)}. Restore the file.")
    now = rows.drop(columns="part")
    both = split.merge(now, "left", on=["path", "slice"], suffixes=("", "_now"))
    present = both["item"].notna()
    changes = {
        "missing": both["path"][~present],
        "new": rows["path"][~rows["path"].isin(split["path"])],
        "other pixels": both["path"][present & (both["fingerprint"] != both["fingerprint_now"])],
        "another label": both["path"][present & (both["label"] != both["label_now"])],
    }
    lines = [
        f"{change}: {paths.nunique()} file(s), such as {paths.iloc[0]}"
        for change, paths in changes.items()
        if len(paths)
    ]
    if lines:
        raise CovnetError(
            "The data has changed since this run was started. Restore it, point --data.root at "
            f"the original, or start a new run.{listing(lines)}"
        )
    return both.drop(columns=["fingerprint_now", "label_now"])
