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
    # The result is cached, because each fold of a cross-validation and the audit need it.
    key = digest(CODE, code_hash("data/patients"), table["fingerprint"].tolist(), items.tolist())
    search = partial(_search, table.reset_index(drop=True), lambda at: cohort.thumbnail(rows[at]))
    return [
        Pair(rows[original], rows[copy], *scores)
        for original, copy, *scores in cohort.store.cache.remembered(key, search)
    ]


def is_flat(image: np.ndarray) -> bool:
    """Say whether a thumbnail is so uniform that two patients' scans could both have it."""
    return bool(np.ptp(image) <= 0.01)


def sampled_rows(table: pd.DataFrame) -> list[int]:
    """Return the rows that are worth a search: every image, and many slices of each volume."""
    rows_by_item = table.groupby("item").groups.values()
    return [
        int(item_rows[at])
        for item_rows in rows_by_item
        for at in spread(len(item_rows), _SLICES_PER_VOLUME)
    ]


def near_copies(image: Images, groups: np.ndarray, first: int = 0) -> list[Pair]:
    """Pair images with their near copies in other groups.

    Args:
        image: Gives each thumbnail.
        groups: The group of each.
        first: Copies are searched only for the images from this index on.
    """
    if len(set(groups.tolist())) < 2:
        return []
    signatures = np.stack([signature(image(at)) for at in range(len(groups))])
    if not (not_blank := np.flatnonzero(~is_blank(signatures))).size:
        return []
    search = Lookalikes(signatures, not_blank.tolist(), same_tones=False)
    nearest = search.nearest(
        np.flatnonzero(not_blank >= first), groups[not_blank], range(_CANDIDATES)
    )
    return [
        Pair(original, copy, False, round(likeness, 3))
        for original, copy in sorted({(min(pair), max(pair)) for pair in nearest})
        if (likeness := as_copies(image(original), image(copy))) >= _SAME_ANATOMY
    ]


def _search(table: pd.DataFrame, image: Images) -> list[Pair]:
    items = table["item"].to_numpy()
    first_occurrence = (
        table.index.to_series().groupby(table["fingerprint"]).transform("min").to_numpy()
    )
    exact = [
        Pair(original, copy, True, 1.0)
        for copy, original in enumerate(first_occurrence)
        if items[original] != items[copy] and not is_flat(image(original))
    ]
    rows = [row for row in sampled_rows(table) if first_occurrence[row] == row]
    near = near_copies(lambda at: image(rows[at]), items[rows])
    return exact + [
        pair._replace(first=rows[pair.first], second=rows[pair.second]) for pair in near
    ]
