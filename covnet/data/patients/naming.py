"""Giving each item its patient. Any evidence can join two items, and none separates them."""

import hashlib
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from itertools import chain, count

import numpy as np

from covnet.data.cohort import Cohort
from covnet.data.items import Item
from covnet.data.patients.copies import find_copies
from covnet.data.patients.inferring import infer_patients
from covnet.data.patients.likeness import SIGNATURE_BYTES
from covnet.data.patients.numbering import is_counter
from covnet.data.store.slices import SliceStore
from covnet.imaging.dicom.patients import key_of
from covnet.imaging.identifiers import identifier
from covnet.storage.cache import code_hash, digest

Link = tuple[int, Hashable]
"""The index of an item, and a key that it shares with the other items of its patient."""


def has_patient(item: Item) -> bool:
    """Say whether the dataset or a header tells whose an item is."""
    return bool(item.patient or item.source.patient)


def name_patients(cohort: Cohort) -> list[str]:
    """Return each item's patient, joining all that ids, folders, headers or pixels link.

    A patient keeps the dataset's id, as it was first typed, unless a DICOM header is involved.
    Pseudonyms count up in file order: a hash of the id could be reversed by trying every id.
    """
    items = cohort.items
    links = chain(_links_by_id(items), _links_by_likeness(cohort), _links_by_copies(cohort))
    typed_ids = {item.patient for item in items}
    names = [""] * len(items)
    for number, members in enumerate(_linked_groups(len(items), links), 1):
        group = [items[index] for index in members]
        name = next((item.patient for item in group if item.patient), None)
        if name is None or any(item.source.kind == "dicom" for item in group):
            name = f"{'patient' if any(map(has_patient, group)) else 'inferred'}-{number:04}"
            while name in typed_ids:
                name += "x"
        for index in members:
            names[index] = name
    return names


def name_excluded_patients(items: Sequence[Item], used: Mapping[int, str]) -> list[str]:
    """Return each item's patient, where some items are not used and so have none yet.

    Args:
        items: The used and the excluded items.
        used: The patient of each used item, by its index.
    """
    taken = set(used.values())
    pseudonyms = (name for number in count(1) if (name := f"excluded-{number:04}") not in taken)
    names = [""] * len(items)
    for members in _linked_groups(len(items), _links_by_id(items)):
        name = next((used[index] for index in members if index in used), None) or next(pseudonyms)
        for index in members:
            names[index] = used.get(index, name)
    return names


def _linked_groups(size: int, links: Iterable[Link]) -> list[list[int]]:
    """Return the groups of indices that share keys, in the order of their first members."""
    from scipy.cluster.hierarchy import DisjointSet

    groups = DisjointSet(range(size))
    first_with: dict[Hashable, int] = {}
    for index, key in links:
        groups.merge(index, first_with.setdefault(key, index))
    return sorted(map(sorted, groups.subsets()))


def _links_by_id(items: Sequence[Item]) -> Iterator[Link]:
    """Link items by the dataset's ids, the ids in DICOM headers, and patients' folders."""
    # If an export gives everybody one id, a table that tells them apart is believed instead.
    all_share_a_header_id = len({item.source.patient for item in items}) == 1
    header_ids_alone = {item.source.patient for item in items if not item.patient}
    for index, item in enumerate(items):
        if item.patient:
            yield index, ("id", identifier(item.patient))
            # Folders and an anonymiser may both count from 1, each in its own order. So a small
            # number links to a header only if that header is all that names some scan.
            key = key_of(item.patient)
            if key and (key in header_ids_alone or not is_counter(item.patient)):
                yield index, ("header", key)
        if item.source.patient and not (all_share_a_header_id and item.patient):
            is_local = item.site and is_counter(item.source.tag("PatientID") or "")
            yield index, (("header", item.site) if is_local else "header", item.source.patient)
        if item.folder:
            yield index, ("folder", item.folder)
        if item.in_scan_folder and not item.patient:
            yield index, ("scan", item.source.path.parent)


def _links_by_likeness(cohort: Cohort) -> Iterator[Link]:
    """Link the items of each inferred group that has an item without a patient."""
    if all(map(has_patient, cohort.items)):
        return
    groups = _infer(cohort.store)
    pairs = zip(groups, cohort.items, strict=True)
    incomplete = {group for group, item in pairs if not has_patient(item)}
    for index, group in enumerate(groups):
        if group in incomplete:
            yield index, ("likeness", group)


def _links_by_copies(cohort: Cohort) -> Iterator[Link]:
    """Link items that show the same slice."""
    item_of_row = cohort.table["item"].tolist()
    for pair in find_copies(cohort):
        indices = item_of_row[pair.first], item_of_row[pair.second]
        first, second = (cohort.items[index] for index in indices)
        # A published split is kept. So is any split that files one image under two labels,
        # since that cannot favour a model.
        in_two_sets = first.part and second.part and first.part != second.part
        if not in_two_sets or (first.screened and first.label == second.label):
            yield from ((index, ("copy", indices)) for index in indices)


def _infer(store: SliceStore) -> list[int]:
    """Group the items by file order and likeness."""
    signatures = np.empty((len(store.items), SIGNATURE_BYTES), np.uint8)
    for index in range(len(store.items)):
        signatures[index] = store.signature(index)
    # File order says nothing about whole scans, so each is treated as alone in its folder.
    sources = [item.source for item in store.items]
    folders = [
        str(source.path.parent if source.kind == "image" else source.path) for source in sources
    ]
    # The result is cached, because each fold of a cross-validation needs it.
    key = digest(code_hash("data/patients"), hashlib.sha256(signatures.data).hexdigest(), folders)
    return list(store.cache.remembered(key, lambda: infer_patients(signatures, folders).tolist()))
