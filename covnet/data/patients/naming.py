"""Who is who. All evidence joins people, and none separates them."""

import hashlib
from collections.abc import Hashable, Iterator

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


def has_patient(item: Item) -> bool:
    """Say whether the dataset or a header tells whose an item is."""
    return bool(item.patient or item.source.patient)


def name_patients(cohort: Cohort) -> list[str]:
    """Return each item's patient, joining all that ids, folders, headers or pixels link.

    A patient keeps the dataset's id, as it was first typed, unless a DICOM header is involved.
    Pseudonyms count up in file order: a hash of the id could be reversed by trying every id.
    """
    from scipy.cluster.hierarchy import DisjointSet

    items = cohort.items
    people = DisjointSet(range(len(items)))
    first_with: dict[Hashable, int] = {}
    for number, link in _links(cohort):
        people.merge(number, first_with.setdefault(link, number))
    owner = cohort.table["item"].tolist()
    for pair in find_copies(cohort):
        a, b = owner[pair.first], owner[pair.second]
        # A published split is kept. So is any split that files one image under two labels,
        # since that cannot favour a model.
        parted = items[a].part and items[b].part and items[a].part != items[b].part
        if not parted or (items[a].screened and items[a].label == items[b].label):
            people.merge(a, b)
    taken = {item.patient for item in items}
    names = [""] * len(items)
    for count, members in enumerate(sorted(map(sorted, people.subsets())), 1):
        group = [items[number] for number in members]
        name = next((item.patient for item in group if item.patient), None)
        if name is None or any(item.source.kind == "dicom" for item in group):
            name = f"{'patient' if any(map(has_patient, group)) else 'inferred'}-{count:04}"
            while name in taken:
                name += "x"
        for number in members:
            names[number] = name
    return names


def _links(cohort: Cohort) -> Iterator[tuple[int, Hashable]]:
    """Yield items with marks that they share with the other items of their patient."""
    items = cohort.items
    # An export that gives everybody one id says less than a table that tells them apart.
    one_header = len({item.source.patient for item in items}) == 1
    unnamed = {item.source.patient for item in items if not item.patient}
    for number, item in enumerate(items):
        if item.patient:
            yield number, ("id", identifier(item.patient))
            # Folders and an anonymiser may both count from 1, each in its own order.
            if (key := key_of(item.patient)) and (key in unnamed or not is_counter(item.patient)):
                yield number, ("header", key)
        if item.source.patient and not (one_header and item.patient):
            is_local = item.site and is_counter(item.source.tag("PatientID") or "")
            yield number, (("header", item.site) if is_local else "header", item.source.patient)
        if item.folder:
            yield number, ("folder", item.folder)
        if item.in_scan_folder and not item.patient:
            yield number, ("scan", item.source.path.parent)
    if not all(map(has_patient, items)):
        groups = _infer(cohort.store)
        unknown = {g for g, item in zip(groups, items, strict=True) if not has_patient(item)}
        yield from ((n, ("likeness", g)) for n, g in enumerate(groups) if g in unknown)


def _infer(store: SliceStore) -> list[int]:
    """Group the items by file order and likeness."""
    signatures = np.empty((len(store.items), SIGNATURE_BYTES), np.uint8)
    for number in range(len(store.items)):
        signatures[number] = store.signature(number)
    # File order says nothing about whole scans, so each stands in a folder of its own.
    sources = [item.source for item in store.items]
    folders = [str(s.path.parent if s.kind == "image" else s.path) for s in sources]
    # Each fold of a cross-validation asks again.
    key = digest(code_hash("data/patients"), hashlib.sha256(signatures.data).hexdigest(), folders)
    return list(store.cache.remembered(key, lambda: infer_patients(signatures, folders).tolist()))
