"""The masks that a model asks for, computed once for each slice."""

import copy
from collections.abc import Sequence

import torch
from torch import Tensor

from covnet import ranks
from covnet.data.cohort import Cohort
from covnet.data.given_masks import KINDS
from covnet.data.store.slices import VERSION
from covnet.models.masks import MaskFinder
from covnet.storage.cache import digest

_BATCH = 16


class MaskCache:
    """Serves a cohort's masks from the cache, also in a loader's worker process."""

    def __init__(self, cohort: Cohort, finder: MaskFinder) -> None:
        self.cohort, self.cache = cohort, cohort.store.cache
        self.identities = {name: finder.identity(name) for name in finder.names}
        # A worker cannot use the GPU, and must be able to redo an entry that the cache has lost.
        self._spare = copy.deepcopy(finder).on_cpu()

    def key(self, name: str, row: int) -> str:
        """Return what one mask of one slice depends on."""
        _, fingerprint, mark = self.cohort.addresses[row]
        source = mark if name.startswith("given/") else fingerprint
        return digest(VERSION, self.identities[name], source, self.cohort.store.canvas)

    def fill(self, finder: MaskFinder, rows: Sequence[int]) -> None:
        """Compute what the cache lacks, shared among the ranks, on the device of `finder`."""

        def fill_share() -> None:
            missing = [
                row
                for row in ranks.share(rows)
                if not all(self.cache.touch("masks", self.key(n, row)) for n in self.identities)
            ]
            size = len(self.identities) * self.cohort.store.canvas.size**2
            self.cache.reserve(len(missing) * size * ranks.world())
            for start in ranks.progress(range(0, len(missing), _BATCH), "Masks", "batch"):
                self._compute(finder, missing[start : start + _BATCH])

        ranks.on_each(fill_share)

    def read(self, rows: Sequence[int]) -> dict[str, Tensor]:
        """Return each mask of some rows, as (B, 1, S, S) in [0, 1]."""
        size, masks = self.cohort.store.canvas.size, {}
        for name in self.identities:
            entries = (
                self.cache.get("masks", self.key(name, row))
                or self._compute(self._spare, [row])[name].numpy().tobytes()
                for row in rows
            )
            levels = torch.frombuffer(bytearray().join(entries), dtype=torch.uint8)
            masks[name] = levels.view(-1, 1, size, size) / 255
        return masks

    def _compute(self, finder: MaskFinder, rows: Sequence[int]) -> dict[str, Tensor]:
        given = {}
        if finder.given:
            store, addresses = self.cohort.store, (self.cohort.addresses[row] for row in rows)
            layers = torch.stack([store.given(item, mark) for item, _, mark in addresses]) / 255
            given = dict(zip(KINDS, layers.split(1, 1), strict=True))
        found = finder(self.cohort.layers(rows), given)
        levels = {name: (mask * 255).round().to(torch.uint8).cpu() for name, mask in found.items()}
        for name, masks in levels.items():
            for row, mask in zip(rows, masks, strict=True):
                self.cache.put("masks", self.key(name, row), mask.numpy().tobytes())
        return levels
