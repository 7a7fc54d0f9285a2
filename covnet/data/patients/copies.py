"""Slices that appear twice, pixel for pixel or rescaled, brightened or recompressed."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd

from covnet.data.cohort import Cohort
from covnet.data.patients.likeness import Lookalikes, as_copies, is_blank, signature
from covnet.data.store.slices import CODE
from covnet.segmentation.probes import spread
from covnet.storage.cache import code_hash, digest

_CANDIDATES = 2
_SLICES_PER_VOLUME = 64
# Rescaled, brightened and recompressed copies of real slices score 0.98 or more.
_SAME_ANATOMY = 0.95

Images = Callable[[int], np.ndarray]


class Pair(NamedTuple):
    """Two rows that show the same slice."""

    first: int
    second: int
    exact: bool
    likeness: float


def find_copies(cohort: Cohort) -> list[Pair]:
    """Pair each copy with its first occurrence, and each slice with its near copies.

    Blank slices, slices without open lungs and slices of one volume are no copies of each other.
    """
    table = cohort.table
    table = table[table["open"].astype(bool)]
    rows, items = table.index.tolist(), table.groupby("item").ngroup().to_numpy()
    # Each fold of a cross-validation asks again, and so does the audit.
    key = digest(CODE, code_hash("data/patients"), table["fingerprint"].tolist(), items.tolist())
    search = partial(_search, table.reset_index(drop=True), lambda at: cohort.thumbnail(rows[at]))
    return [
        Pair(rows[a], rows[b], *rest) for a, b, *rest in cohort.store.cache.remembered(key, search)
    ]


def is_flat(image: np.ndarray) -> bool:
    """Say whether a thumbnail is so empty that anybody's scan may have the same."""
    return bool(np.ptp(image) <= 0.01)


def sampled_rows(table: pd.DataFrame) -> list[int]:
    """Return the rows that are worth a search: every image, and many slices of each volume."""
    each = table.groupby("item").groups.values()
    return [int(own[at]) for own in each for at in spread(len(own), _SLICES_PER_VOLUME)]


def near_copies(image: Images, groups: np.ndarray, first: int = 0) -> list[Pair]:
    """Pair images with their near copies in other groups.

    Args:
        image: Gives each thumbnail.
        groups: The group of each.
        first: The first one whose copies are wanted.
    """
    if len(set(groups.tolist())) < 2:
        return []
    signatures = np.stack([signature(image(at)) for at in range(len(groups))])
    if not (shown := np.flatnonzero(~is_blank(signatures))).size:
        return []
    search = Lookalikes(signatures, shown.tolist(), same_tones=False)
    nearest = search.nearest(np.flatnonzero(shown >= first), groups[shown], range(_CANDIDATES))
    return [
        Pair(a, b, False, round(likeness, 3))
        for a, b in sorted({(min(pair), max(pair)) for pair in nearest})
        if (likeness := as_copies(image(a), image(b))) >= _SAME_ANATOMY
    ]


def _search(table: pd.DataFrame, image: Images) -> list[Pair]:
    items = table["item"].to_numpy()
    first = table.index.to_series().groupby(table["fingerprint"]).transform("min").to_numpy()
    exact = [
        Pair(a, b, True, 1.0)
        for b, a in enumerate(first)
        if items[a] != items[b] and not is_flat(image(a))
    ]
    rows = [row for row in sampled_rows(table) if first[row] == row]
    near = near_copies(lambda at: image(rows[at]), items[rows])
    return exact + [one._replace(first=rows[one.first], second=rows[one.second]) for one in near]
