"""From manifest rows to batches, in the same order on any number of devices."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.utils.data import Dataset, Sampler

from covnet import ranks
from covnet.data.store import SliceStore


class Batch(NamedTuple):
    """Slices as they leave a loader.

    Attributes:
        rows: Their rows in the manifest. An array, so that it stays on the CPU.
        levels: (B, channels, S, S) uint8: the slice, then any masks.
        labels: (B,) class numbers.
    """

    rows: np.ndarray
    levels: Tensor
    labels: Tensor

    @property
    def slices(self) -> Tensor:
        """The slices as (B, 1, S, S) in [0, 1]."""
        return self.levels[:, :1] / 255

    @property
    def masks(self) -> Tensor:
        """The lung and lesion masks as (B, 2, S, S) in [0, 1]."""
        return self.levels[:, 1:] / 255


class Slices(Dataset[Batch]):
    """Maps a list of manifest rows to a batch."""

    def __init__(self, store: SliceStore, manifest: pd.DataFrame, classes: Sequence[str]) -> None:
        self.store = store
        self.addresses = list(
            manifest[["item", "slice", "fingerprint"]].itertuples(index=False, name=None)
        )
        self.labels = torch.tensor(pd.Index(classes).get_indexer(pd.Index(manifest["label"])))

    def __getitem__(self, rows: list[int]) -> Batch:
        levels = torch.stack([self.store.get(*self.addresses[row]) for row in rows])
        return Batch(np.array(rows), levels, self.labels[rows])


class ShuffledBatches(Sampler[list[int]]):
    """This rank's share of each global batch, in an order that the seed and epoch decide.

    The rows that do not fill a last batch sit the epoch out: batch statistics of a few slices
    would be noise.
    """

    def __init__(self, rows: Sequence[int], size: int, seed: int, epoch: int) -> None:
        self.rows, self.size, self.seed, self.epoch = rows, size, seed, epoch

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch's order. Lightning calls this."""
        self.epoch = epoch

    def __len__(self) -> int:
        return len(self.rows) // self.size

    def __iter__(self) -> Iterator[list[int]]:
        order = np.random.default_rng([self.seed, self.epoch]).permutation(self.rows).tolist()
        for start in range(0, len(self) * self.size, self.size):
            yield list(ranks.share(order[start : start + self.size]))


def ordered_batches(rows: Sequence[int], size: int, *, even: bool = False) -> list[list[int]]:
    """Deal whole batches to the ranks, so that a slice has the same company on any number of them.

    Args:
        rows: The manifest rows.
        size: The batch size.
        even: Repeat the first batch until all ranks have as many, as DDP's forward pass needs.
            The caller must then collect results by row.
    """
    batches = [list(rows[start : start + size]) for start in range(0, len(rows), size)]
    if even:
        batches += batches[:1] * (-len(batches) % ranks.world())
    return list(ranks.share(batches))
