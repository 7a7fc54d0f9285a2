"""Slices that appear twice, pixel for pixel or rescaled, brightened or recompressed."""

import numpy as np

from covnet.data.likeness import Lookalikes, as_copies, is_blank, signature
from covnet.data.module import SliceData

_CANDIDATES = 2
# Rescaled, brightened and recompressed copies of real slices score 0.98 or more.
_SAME_ANATOMY = 0.95

Pair = tuple[int, int, bool, float]
"""Two manifest rows, whether their pixels are equal, and their likeness."""


def find_duplicates(data: SliceData) -> list[Pair]:
    """Pair each copy with its first occurrence, and each slice with its near copies.

    Blank slices, and slices of one volume, are no copies of each other.
    """
    manifest, slices = data.manifest, data.slices()
    signatures = np.stack([signature(slices[[row]].slices[0, 0].numpy()) for row in manifest.index])
    items = manifest["item"].to_numpy()
    shown = manifest[~is_blank(signatures)]
    first = shown.index.to_series().groupby(shown["fingerprint"]).transform("min")
    pairs = [
        (a, b, True, 1.0) for a, b in zip(first, shown.index, strict=True) if items[a] != items[b]
    ]
    if distinct := first.unique().tolist():
        search = Lookalikes(signatures, distinct, same_tones=False)
        nearest = search.nearest(np.arange(len(distinct)), items[distinct], range(_CANDIDATES))
        for a, b in sorted({(min(pair), max(pair)) for pair in nearest}):
            if (likeness := as_copies(*slices[[a, b]].slices[:, 0].numpy())) >= _SAME_ANATOMY:
                pairs.append((a, b, False, round(likeness, 3)))
    return pairs
