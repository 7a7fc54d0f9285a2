"""Tensors that are computed once for each slice of a cohort."""

from collections.abc import Sequence

import torch
from torch import Tensor

from covnet.data.cohort import Cohort
from covnet.process import ranks


class RowCache:
    """Serves named tensors from the cache, and computes those that it lacks or has lost.

    Attributes:
        sizes: The number of values that each name has for a slice.
        batch: How many slices are computed together.
    """

    kind: str
    """The cache's folder."""
    dtype: torch.dtype

    def __init__(self, cohort: Cohort, sizes: dict[str, int], batch: int) -> None:
        self.cohort, self.cache, self.sizes, self.batch = cohort, cohort.store.cache, sizes, batch

    def key(self, name: str, row: int) -> str:
        """Return a digest of everything that one entry depends on."""
        raise NotImplementedError

    def compute(self, names: list[str], rows: list[int]) -> dict[str, Tensor]:
        """Return at least these names' tensors, with a row for each slice."""
        raise NotImplementedError

    def fill(self, rows: Sequence[int]) -> None:
        """Compute what the cache lacks, shared among the ranks."""
        ranks.on_each(lambda: self._fill(ranks.share(rows)))

    def _fill(self, rows: Sequence[int]) -> None:
        missing = {
            name: {row for row in rows if not self.cache.touch(self.kind, self.key(name, row))}
            for name in self.sizes
        }
        values = sum(len(missing[name]) * size for name, size in self.sizes.items())
        self.cache.reserve(values * self.dtype.itemsize * ranks.world())
        pending = sorted(set[int]().union(*missing.values()))
        starts = range(0, len(pending), self.batch)
        for start in ranks.progress(starts, self.kind.capitalize(), "batch"):
            batch_rows = pending[start : start + self.batch]
            self._store(
                [name for name in missing if not missing[name].isdisjoint(batch_rows)], batch_rows
            )

    def _store(self, names: list[str], rows: list[int]) -> dict[str, list[bytes]]:
        entries = {
            name: [row_values.numpy().tobytes() for row_values in values.cpu()]
            for name, values in self.compute(names, rows).items()
        }
        for name, payloads in entries.items():
            for row, payload in zip(rows, payloads, strict=True):
                self.cache.put(self.kind, self.key(name, row), payload)
        return entries

    def read(self, name: str, rows: Sequence[int]) -> Tensor:
        """Return (B, size) values, on the CPU."""
        entries = (
            self.cache.get(self.kind, self.key(name, row)) or self._store([name], [row])[name][0]
            for row in rows
        )
        return torch.frombuffer(bytearray().join(entries), dtype=self.dtype).view(len(rows), -1)
