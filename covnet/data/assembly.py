"""From a dataset's items to its cohort: decode, screen, label, and give each its patient."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from covnet.data.changes import changed_files, describe, require_columns
from covnet.data.cohort import Cohort
from covnet.data.exclusions import Exclusion, Reason
from covnet.data.given_masks import without_masks
from covnet.data.intake import A_MASK
from covnet.data.items import Item, Listing, Omitted, refuse, report
from covnet.data.labelling import is_inferred
from covnet.data.needs import Needs
from covnet.data.patients.naming import has_patient, name_excluded_patients, name_patients
from covnet.data.siblings import adopted
from covnet.data.store.slices import Decoded, SliceStore
from covnet.data.tables.classes import match_classes, spelling
from covnet.errors import CovnetError
from covnet.imaging import ReadOptions
from covnet.imaging.identifiers import identifier
from covnet.process import ranks
from covnet.segmentation import Unsuitable

# If this share of the scans is not in a lung window, the dataset is taken to use another window.
MIN_ODD_SHARE = 0.1
_COLUMNS = ["path", "slice", "label", "part", "fingerprint", "mark", "item", "open"]

Identify = Callable[[Sequence[Item]], list[Item]]


def relative_path(item: Item, root: Path) -> str:
    """Return the path under which an item appears in tables."""
    return Path(os.path.relpath(item.source.path, root)).as_posix()


def assemble(
    title: str,
    listing: Listing,
    root: Path,
    needs: Needs,
    reading: ReadOptions,
    identify: Identify,
    stored: pd.DataFrame | None = None,
    settled: Mapping[str, str] = {},
) -> Cohort:
    """Return the cohort. Its rows have parts only if the dataset has its own split.

    Args:
        title: The dataset's name.
        listing: Its items.
        root: Where paths start.
        needs: What the model asks of it.
        reading: How files become slices.
        identify: Adds what the dataset's layout says about patients.
        stored: A run's split. It then gives the rows, patients and parts, and the data must
            still be what it was.
        settled: The patient of each path that other folds have. Those scans are kept, and so are
            the groups that were inferred for them.
    """
    _check_masks(listing.items, needs)
    # A stored split may hold scans that a new run would leave out.
    stored_paths = set(settled if stored is None else stored["path"])
    scans = {item.source.path for item in without_masks(listing.items)}
    candidates = [
        item
        for item in listing.items
        if item.source.path in scans or relative_path(item, root) in stored_paths
    ]
    all_decoded = SliceStore(candidates, needs, reading).fill(listing.faults)
    any_window = _takes_any_window(all_decoded, needs)
    rules = replace(needs, any_window=any_window)
    items, decoded, refused = list[Item](), list[Decoded](), list[Omitted]()
    for item, content in zip(candidates, all_decoded, strict=True):
        refusal = rules.refusal(content.unsuitable, content.open)
        if refusal is None or relative_path(item, root) in stored_paths:
            items.append(item)
            decoded.append(content)
        else:
            reason = Reason.MASK if content.unsuitable == A_MASK else Reason.UNSUITABLE
            refused.append(Omitted(item, reason, str(refusal)))
    report("Left out", [(omitted.item.source.path, omitted.message) for omitted in refused])
    if not items:
        ranks.fail(f"No scan under {root} can be used. {refused[0].message if refused else ''}")
    if stored is None and needs.classes and needs.any_window is None:
        _check_classes_remain(items, refused)
    pairs = zip(items, decoded, strict=True)
    report("Read", [(item.source.path, note) for item, content in pairs for note in content.notes])

    in_other_window = [
        at for at, content in enumerate(decoded) if content.unsuitable == Unsuitable.OTHER_WINDOW
    ]
    if stored is None:
        advice = "It is not in a lung window. A model can learn such a difference between scans."
        report("Kept", [(items[at].source.path, advice) for at in in_other_window])

    identified = items
    if stored is None:
        identified = ranks.on_first(lambda: identify(items))
    else:
        with suppress(CovnetError):  # The split has the patients, so an unclear layout is no harm.
            identified = identify(items)
    cohort = Cohort(
        title=title,
        classes=needs.classes or (),
        patients="given" if all(map(has_patient, identified)) else "inferred",
        store=SliceStore(identified, needs, reading),
        excluded=(),
        in_other_window=frozenset(in_other_window),
        _table=_slice_rows(identified, dict(enumerate(decoded)), root, needs.classes),
        has_hounsfield_units=any(content.has_hu for content in decoded),
    )
    if stored is None:
        cohort = _with_new_patients(cohort, root, settled)
    else:
        cohort = _with_stored_patients(cohort, stored, needs)
    omitted = [*listing.omitted, *refused]
    return replace(cohort, excluded=_exclusions(cohort, items, omitted, root, identify))


def outline(
    title: str, listing: Listing, root: Path, needs: Needs, reading: ReadOptions, identify: Identify
) -> Cohort:
    """Return a cohort with one row for each item and the patients that ids give. See `assemble`."""
    refuse(listing.faults)
    _check_masks(listing.items, needs)
    items = identify(without_masks(listing.items))
    unread = Decoded([""], [True], lesion=[True])
    rows = _slice_rows(items, dict.fromkeys(range(len(items)), unread), root, needs.classes)
    names = [
        identifier(item.patient) if item.patient else f"{item.site}/{item.source.patient or index}"
        for index, item in enumerate(items)
    ]
    store, table = SliceStore(items, needs, reading), _with_patients(rows, items, names, root)
    return Cohort(title, needs.classes or (), "given", store, (), frozenset(), table)


def unlabelled_cohort(store: SliceStore, decoded: Mapping[int, Decoded], needs: Needs) -> Cohort:
    """Return the usable slices of some of a store's items, for computing their features."""
    usable = {
        index: content
        for index, content in decoded.items()
        if not needs.refusal(content.unsuitable, content.open)
    }
    rows = _slice_rows(store.items, usable, Path(), None)
    cohort = Cohort("", (), "given", store, (), frozenset(), rows)
    return cohort if needs.open_lungs == "all" else cohort.select(rows["open"].astype(bool))


def _takes_any_window(decoded: Sequence[Decoded], needs: Needs) -> bool:
    """Say whether scans in other windows are used. A trained model has stored the answer."""
    if needs.any_window is not None:
        return needs.any_window
    in_other_window = [
        bool(content.unsuitable)
        for content in decoded
        if not needs.refusal(content.unsuitable, content.open)
    ]
    return sum(in_other_window) / max(len(in_other_window), 1) >= MIN_ODD_SHARE


def _check_masks(items: Sequence[Item], needs: Needs) -> None:
    kinds = needs.masks.given if needs.masks else ()
    lacking = "a branch has `mask: given`, and this scan has no mask of its"
    refuse(
        [
            f"{item.source.path}: {lacking} {kind}"
            for item in without_masks(items)
            for kind in kinds
            if getattr(item, kind) is None
        ]
    )
    if needs.classes and any(item.slice_labels and not item.lesions for item in items):
        raise CovnetError("Data with masks needs a lesions/ folder to label its slices.")


def _check_classes_remain(used: Sequence[Item], refused: Sequence[Omitted]) -> None:
    """Refuse to train a model that would have a class of which it has seen nothing."""
    remaining = {label for item in used for label in item.labels}
    for item, _, message in refused:
        if lost := set(item.labels) - remaining:
            ranks.fail(
                f"Every scan of the class {min(lost)!r} was left out, such as {item.source.path}: "
                f"{message} Replace these scans, or remove the class."
            )


def _slice_rows(
    items: Sequence[Item], decoded: Mapping[int, Decoded], root: Path, classes: Sequence[str] | None
) -> pd.DataFrame:
    """Return a row for each labelled slice of the decoded items."""
    labels = (label for item in items for label in item.labels)
    class_of = match_classes(labels, classes) if classes else None
    rows = []
    for index, content in decoded.items():
        item = items[index]
        path = relative_path(item, root)
        for at, fingerprint in enumerate(content.fingerprints):
            label: str | None = item.label
            if class_of and item.slice_labels:
                label = item.slice_labels[content.lesion[at]]
            if label is None:
                continue
            label = class_of[label] if class_of else label
            position = content.first + at * content.stride
            mask_hash = content.marks[at] if content.marks else ""
            rows.append(
                (path, position, label, item.part, fingerprint, mask_hash, index, content.open[at])
            )
    return pd.DataFrame(rows, columns=_COLUMNS)


def _with_new_patients(cohort: Cohort, root: Path, settled: Mapping[str, str]) -> Cohort:
    items = cohort.items
    names = ranks.on_first_patiently(lambda: name_patients(cohort))
    names = adopted(items, names, [settled.get(relative_path(item, root)) for item in items])
    return replace(cohort, _table=_with_patients(cohort.table, items, names, root))


def _with_stored_patients(cohort: Cohort, stored: pd.DataFrame, needs: Needs) -> Cohort:
    table = ranks.on_first(lambda: _rejoin(cohort.table, stored, needs))
    table = _with_lone_images(table, cohort.items)
    patients = "inferred" if is_inferred(table["patient"]).any() else cohort.patients
    return replace(cohort, _table=table, patients=patients)


def _exclusions(
    cohort: Cohort, used: Sequence[Item], omitted: Sequence[Omitted], root: Path, identify: Identify
) -> tuple[Exclusion, ...]:
    """Give the omitted items their patients, scans and classes, under the cohort's names."""
    if not omitted:
        return ()
    items = [*used, *(item for item, _, _ in omitted)]
    # Scans that are not used must not stop a run by making the layout unclear.
    with suppress(CovnetError):
        identified = {item.source.path: item for item in identify(items)}
        items = [identified[item.source.path] for item in items]
    table = cohort.table
    names = name_excluded_patients(items, dict(zip(table["item"], table["patient"], strict=True)))
    class_of = {spelling(name): name for name in cohort.classes}
    exclusions = []
    for index, (_, reason, message) in enumerate(omitted, len(used)):
        item, patient = items[index], names[index]
        path = relative_path(item, root)
        in_visit = item.source.kind == "image" and (has_patient(item) or item.in_scan_folder)
        scan = _visit(item, patient, root) if in_visit else path
        label = class_of.get(spelling(item.label))
        exclusions.append(
            Exclusion(path, scan, patient, label, item.part, reason, message, item.columns)
        )
    return tuple(exclusions)


def _with_patients(
    rows: pd.DataFrame, items: Sequence[Item], names: list[str], root: Path
) -> pd.DataFrame:
    """Add patients and scans. A scan is a volume, or a patient's loose images of one visit."""
    item_of_row = rows["item"].to_numpy()
    is_image = np.array([item.source.kind == "image" for item in items])[item_of_row]
    visits = np.array([_visit(item, name, root) for item, name in zip(items, names, strict=True)])
    patient = pd.Series(np.array(names, object)[item_of_row], rows.index, dtype=str)
    table = rows.assign(patient=patient, scan=rows["path"].mask(is_image, visits[item_of_row]))
    return _with_lone_images(table, items)


def _with_lone_images(table: pd.DataFrame, items: Sequence[Item]) -> pd.DataFrame:
    """Make each image of an unknown patient a scan, as an inferred group may mix people."""
    has_scan = np.array([has_patient(item) or item.in_scan_folder for item in items])
    row_has_scan = pd.Series(has_scan[table["item"]], table.index)
    # A stored split may name patients that the layout no longer shows. Their scans are kept.
    joined_by_likeness = row_has_scan.groupby(table["patient"]).transform("any")
    alone = ~row_has_scan & (joined_by_likeness | is_inferred(table["patient"]))
    return table.assign(scan=table["scan"].mask(alone, table["path"]))


def _visit(item: Item, patient: str, root: Path) -> str:
    """Name an image's scan after its patient and the folders below theirs, or after its folder."""
    folders = item.source.path.parent.parts
    bare_id = identifier((item.patient or "").rpartition(":")[2].removeprefix(f"{item.site}/"))
    depths = [at for at, name in enumerate(folders) if bare_id and identifier(name) == bare_id]
    if depths:
        return "/".join([patient, *folders[depths[-1] + 1 :]])
    return Path(relative_path(item, root)).parent.as_posix() if item.in_scan_folder else patient


def _rejoin(rows: pd.DataFrame, split: pd.DataFrame, needs: Needs) -> pd.DataFrame:
    """Return a stored split's rows with their items, if the data is still what it was."""
    if lines := describe(changed_files(rows, split := require_columns(split), needs)):
        raise CovnetError(
            "The data has changed since this run was started. Restore it, point --data.root at "
            f"the original, or start a new run.{lines}"
        )
    return split.merge(rows.drop(columns=["label", "part", "fingerprint"]), on=["path", "slice"])
