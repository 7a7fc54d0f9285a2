"""The masks that a model asks for, computed once for each slice."""

import copy
from collections.abc import Sequence

import torch
from torch import Tensor

from covnet.data.cohort import Cohort
from covnet.data.given_masks import KINDS
from covnet.data.store.rows import RowCache
from covnet.data.store.slices import CODE
from covnet.models.masks import MaskFinder
from covnet.storage.cache import code_hash, digest

_BATCH = 16


class MaskCache(RowCache):
    """Computes the masks of some rows on the finder's device, and serves those of any row."""

    kind, dtype = "masks", torch.uint8

    def __init__(self, cohort: Cohort, finder: MaskFinder, rows: Sequence[int]) -> None:
        super().__init__(cohort, dict.fromkeys(finder.names, cohort.store.canvas.size**2), _BATCH)
        common = CODE, code_hash("models/masks.py"), cohort.store.canvas
        self._identities = {name: digest(common, finder.identity(name)) for name in finder.names}
        self._finder = finder
        self.fill(rows)
        # A loader's worker cannot use the GPU, and must be able to redo an entry that is lost.
        self._finder = copy.deepcopy(finder).on_cpu()

    def key(self, name: str, row: int) -> str:
        """Return what one mask of one slice depends on."""
        _, fingerprint, given_hash = self.cohort.addresses[row]
        is_given = name.startswith("given/")
        return digest(self._identities[name], given_hash if is_given else fingerprint)

    def compute(self, names: list[str], rows: list[int]) -> dict[str, Tensor]:
        """Return all masks as grey levels."""
        given = {}
        if self._finder.given:
            store, addresses = self.cohort.store, (self.cohort.addresses[row] for row in rows)
            layers = torch.stack([store.given(item, key) for item, _, key in addresses]) / 255
            given = dict(zip(KINDS, layers.split(1, 1), strict=True))
        masks = self._finder(self.cohort.layers(rows), given)
        return {name: (mask * 255).round().to(self.dtype) for name, mask in masks.items()}

    def of(self, rows: Sequence[int]) -> dict[str, Tensor]:
        """Return each mask of some rows, as (B, 1, S, S) in [0, 1]."""
        size = self.cohort.store.canvas.size
        return {name: self.read(name, rows).view(-1, 1, size, size) / 255 for name in self.sizes}
