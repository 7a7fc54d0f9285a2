"""Slices that appear twice, pixel for pixel or rescaled, brightened or recompressed."""

import json
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from covnet.data.cohort import Cohort
from covnet.data.likeness import Lookalikes, as_copies, is_blank, signature
from covnet.data.store import VERSION
from covnet.segmentation.open_lungs import spread
from covnet.storage.cache import digest

_CANDIDATES = 2
_SLICES_PER_VOLUME = 64
# Rescaled, brightened and recompressed copies of real slices score 0.98 or more.
_SAME_ANATOMY = 0.95


class Pair(NamedTuple):
    """Two rows that show the same slice."""

    first: int
    second: int
    exact: bool
    likeness: float


def find_copies(*cohorts: Cohort) -> list[Pair]:
    """Pair each copy with its first occurrence, and each slice with its near copies.

    Blank slices, slices without open lungs and slices of one volume are no copies of each other.
    The rows of several cohorts are numbered one after the other.
    """
    tables = [
        cohort.table.assign(cohort=n).reset_index(names="row") for n, cohort in enumerate(cohorts)
    ]
    table = pd.concat(tables, ignore_index=True)
    table = table[table["open"].astype(bool)]
    table = table.assign(item=table.groupby(["cohort", "item"]).ngroup())
    # Each fold of a cross-validation asks again, and so does the audit.
    key = digest(VERSION, "copies", table["fingerprint"].tolist(), table["item"].tolist())
    cache = cohorts[0].store.cache
    if (stored := cache.get("sources", key)) is None:
        found = _search(table.reset_index(drop=True), cohorts)
        stored = memoryview(json.dumps(found, default=int).encode())
        cache.put("sources", key, bytes(stored))
    rows = table.index.tolist()
    return [Pair(rows[a], rows[b], *rest) for a, b, *rest in json.loads(bytes(stored))]


def _search(table: pd.DataFrame, cohorts: Sequence[Cohort]) -> list[Pair]:
    owners, rows, items = (table[name].to_numpy() for name in ("cohort", "row", "item"))

    def image(at: int) -> np.ndarray:
        return cohorts[int(owners[at])].thumbnail(rows[at])

    first = table.index.to_series().groupby(table["fingerprint"]).transform("min").to_numpy()
    pairs = [
        Pair(a, b, True, 1.0)
        for b, a in enumerate(first)
        if items[a] != items[b] and np.ptp(image(a)) > 0.01
    ]
    sample = [
        int(own[at])
        for own in table.groupby("item").indices.values()
        for at in spread(len(own), _SLICES_PER_VOLUME)
        if first[own[at]] == own[at]
    ]
    if not sample:
        return pairs
    signatures = np.stack([signature(image(at)) for at in sample])
    if shown := np.flatnonzero(~is_blank(signatures)).tolist():
        search = Lookalikes(signatures, shown, same_tones=False)
        nearest = search.nearest(np.arange(len(shown)), items[sample][shown], range(_CANDIDATES))
        for a, b in sorted({(sample[min(pair)], sample[max(pair)]) for pair in nearest}):
            if (likeness := as_copies(image(a), image(b))) >= _SAME_ANATOMY:
                pairs.append(Pair(a, b, False, round(likeness, 3)))
    return pairs
