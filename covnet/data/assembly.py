"""From a dataset's items to its cohort: decode, screen, label, and tell who is who."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from covnet import ranks
from covnet.data.changes import changed_files, describe, require_columns
from covnet.data.cohort import Cohort
from covnet.data.given_masks import without_masks
from covnet.data.items import Item, Listing, refuse, report
from covnet.data.needs import Needs
from covnet.data.patients.naming import has_patient, name_patients
from covnet.data.siblings import adopted
from covnet.data.store.slices import Decoded, SliceStore
from covnet.data.tables.classes import match_classes
from covnet.errors import CovnetError
from covnet.imaging import ReadOptions
from covnet.imaging.identifiers import identifier

_MIN_ODD_SHARE = 0.1
_COLUMNS = ["path", "slice", "label", "part", "fingerprint", "mark", "item", "open"]

Identify = Callable[[Sequence[Item]], list[Item]]


def relative_path(item: Item, root: Path) -> str:
    """Return the path under which an item appears in tables."""
    return Path(os.path.relpath(item.source.path, root)).as_posix()


def assemble(
    title: str,
    found: Listing,
    root: Path,
    needs: Needs,
    reading: ReadOptions,
    identify: Identify,
    stored: pd.DataFrame | None = None,
    settled: Mapping[str, str] = {},
) -> Cohort:
    """Return the cohort, with the parts that its items have by themselves.

    Args:
        title: The dataset's name.
        found: Its items.
        root: Where paths start.
        needs: What the model asks of it.
        reading: How files become slices.
        identify: Adds what the dataset's layout says about patients.
        stored: A run's split. It then gives the rows, patients and parts, and the data must
            still be what it was.
        settled: The patient of each path that other folds have. Those scans are kept, and so are
            the groups that were inferred for them.
    """
    _check_masks(found.items, needs)
    decoded = SliceStore(found.items, needs, reading).fill(found.faults)
    any_window = _takes_any_window(decoded, needs)
    rules = replace(needs, any_window=any_window)
    reasons = [rules.refusal(known.unsuitable, known.open) for known in decoded]
    # A stored split may hold scans that a new run would leave out.
    paths = set(settled if stored is None else stored["path"])
    used = [
        reason is None or relative_path(item, root) in paths
        for reason, item in zip(reasons, found.items, strict=True)
    ]
    left_out = [
        (item.source.path, str(reason))
        for item, reason, is_used in zip(found.items, reasons, used, strict=True)
        if not is_used
    ]
    report("Left out", left_out)
    items = [item for item, is_used in zip(found.items, used, strict=True) if is_used]
    decoded = [known for known, is_used in zip(decoded, used, strict=True) if is_used]
    if not items:
        ranks.fail(f"No scan under {root} can be used. {''.join(r for _, r in left_out[:1])}")
    if stored is None and needs.classes and needs.any_window is None:
        _check_classes_remain(found.items, items, dict(left_out))
    pairs = zip(items, decoded, strict=True)
    report("Read", [(item.source.path, note) for item, known in pairs for note in known.notes])
    if stored is None:
        items = ranks.on_first(lambda: identify(items))
    else:
        with suppress(CovnetError):  # the split has settled who is who
            items = identify(items)

    scans = {item.source.path for item in without_masks(found.items)}
    cohort = Cohort(
        title,
        needs.classes or (),
        "given" if all(map(has_patient, items)) else "inferred",
        SliceStore(items, needs, reading),
        (*found.left_out, *left_out),
        any_window,
        _slice_rows(items, dict(enumerate(decoded)), root, needs.classes),
        tuple((path, reason) for path, reason in left_out if path in scans),
    )
    if stored is not None:
        table = ranks.on_first(lambda: _rejoin(cohort.table, stored, needs))
        table = _with_lone_images(table, items)
        inferred = table["patient"].str.startswith("inferred-").any()
        return replace(cohort, _table=table, patients="inferred" if inferred else cohort.patients)
    names = ranks.on_first_patiently(lambda: name_patients(cohort))
    names = adopted(items, names, [settled.get(relative_path(item, root)) for item in items])
    return replace(cohort, _table=_with_patients(cohort.table, items, names, root))


def outline(
    title: str, found: Listing, root: Path, needs: Needs, reading: ReadOptions, identify: Identify
) -> Cohort:
    """Return a cohort with one row for each item and the patients that ids give. See `assemble`."""
    refuse(found.faults)
    _check_masks(found.items, needs)
    items = identify(without_masks(found.items))
    unread = Decoded([""], [True], lesion=[True])
    rows = _slice_rows(items, dict.fromkeys(range(len(items)), unread), root, needs.classes)
    names = [
        identifier(item.patient) if item.patient else f"{item.site}/{item.source.patient or number}"
        for number, item in enumerate(items)
    ]
    store, table = SliceStore(items, needs, reading), _with_patients(rows, items, names, root)
    return Cohort(title, needs.classes or (), "given", store, (), False, table)


def unlabelled_cohort(store: SliceStore, decoded: Mapping[int, Decoded], needs: Needs) -> Cohort:
    """Return the slices that count of some of a store's items, for computing their features."""
    usable = {n: own for n, own in decoded.items() if not needs.refusal(own.unsuitable, own.open)}
    rows = _slice_rows(store.items, usable, Path(), None)
    cohort = Cohort("", (), "given", store, (), False, rows)
    return cohort if needs.open_lungs == "all" else cohort.select(rows["open"].astype(bool))


def _takes_any_window(decoded: Sequence[Decoded], needs: Needs) -> bool:
    """Say whether scans in other windows count. A trained model knows; else the cohort decides."""
    if needs.any_window is not None:
        return needs.any_window
    odd = [own.unsuitable for own in decoded if not needs.refusal(own.unsuitable, own.open)]
    return sum(map(bool, odd)) / max(len(odd), 1) >= _MIN_ODD_SHARE


def _check_masks(items: Sequence[Item], needs: Needs) -> None:
    kinds = needs.masks.given if needs.masks else ()
    refuse(
        [
            f"{item.source.path}: a branch has `mask: given`, and this scan has no mask of its {k}"
            for item in without_masks(items)
            for k in kinds
            if getattr(item, k) is None
        ]
    )
    if needs.classes and any(item.slice_labels and not item.lesions for item in items):
        raise CovnetError("Data with masks needs a lesions/ folder to label its slices.")


def _check_classes_remain(
    listed: Sequence[Item], used: Sequence[Item], reasons: Mapping[Path, str]
) -> None:
    """Refuse to train a model that would have a class of which it has seen nothing."""
    kept = {label for item in used for label in item.labels}
    for item in listed:
        if lost := set(item.labels) - kept:
            ranks.fail(
                f"Every scan of the class {min(lost)!r} was left out, such as {item.source.path}: "
                f"{reasons[item.source.path]} Replace these scans, or remove the class."
            )


def _slice_rows(
    items: Sequence[Item], decoded: Mapping[int, Decoded], root: Path, classes: Sequence[str] | None
) -> pd.DataFrame:
    names = match_classes((n for item in items for n in item.labels), classes) if classes else None
    rows = []
    for number, known in decoded.items():
        path = relative_path(item := items[number], root)
        for at, fingerprint in enumerate(known.fingerprints):
            label = (
                item.slice_labels[known.lesion[at]] if names and item.slice_labels else item.label
            )
            if label is not None:
                label, mark = names[label] if names else label, "".join(known.marks[at : at + 1])
                place = known.first + at * known.stride
                rows.append(
                    (path, place, label, item.part, fingerprint, mark, number, known.open[at])
                )
    return pd.DataFrame(rows, columns=_COLUMNS)


def _with_patients(
    rows: pd.DataFrame, items: Sequence[Item], names: list[str], root: Path
) -> pd.DataFrame:
    """Add patients and scans. A scan is a volume, or a patient's loose images of one visit."""
    owner = rows["item"].to_numpy()
    loose = np.array([item.source.kind == "image" for item in items])[owner]
    visits = np.array([_visit(item, name, root) for item, name in zip(items, names, strict=True)])
    patient = pd.Series(np.array(names, object)[owner], rows.index, dtype=str)
    table = rows.assign(patient=patient, scan=rows["path"].mask(loose, visits[owner]))
    return _with_lone_images(table, items)


def _with_lone_images(table: pd.DataFrame, items: Sequence[Item]) -> pd.DataFrame:
    """Make each image of an unknown patient a scan: an inferred group may hold strangers."""
    is_placed = np.array([has_patient(item) or item.in_scan_folder for item in items])
    named = pd.Series(is_placed[table["item"]], table.index)
    # A stored split may name patients that the layout no longer shows. Their scans stay.
    joined = named.groupby(table["patient"]).transform("any")
    alone = ~named & (joined | table["patient"].str.startswith("inferred-"))
    return table.assign(scan=table["scan"].mask(alone, table["path"]))


def _visit(item: Item, patient: str, root: Path) -> str:
    """Name an image's scan after its patient and the folders below theirs, or after its folder."""
    names = item.source.path.parent.parts
    own = identifier((item.patient or "").rpartition(":")[2].removeprefix(f"{item.site}/"))
    places = [at for at, name in enumerate(names) if own and identifier(name) == own]
    if places:
        return "/".join([patient, *names[places[-1] + 1 :]])
    return Path(relative_path(item, root)).parent.as_posix() if item.in_scan_folder else patient


def _rejoin(rows: pd.DataFrame, split: pd.DataFrame, needs: Needs) -> pd.DataFrame:
    """Return a stored split's rows with their items, if the data is still what it was."""
    if lines := describe(changed_files(rows, split := require_columns(split), needs)):
        raise CovnetError(
            "The data has changed since this run was started. Restore it, point --data.root at "
            f"the original, or start a new run.{lines}"
        )
    return split.merge(rows.drop(columns=["label", "part", "fingerprint"]), on=["path", "slice"])
