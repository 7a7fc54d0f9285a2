"""The cache of features from branches with nothing trainable ahead of them."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from covnet.data.batches import Batch, Batcher
from covnet.data.cohort import Cohort
from covnet.data.store.rows import RowCache
from covnet.inference.predictor import Predictor, needs_of
from covnet.inference.runtime import Runtime
from covnet.models.weights import weights_hash
from covnet.storage.cache import code_hash, digest

_MODELS = ("attention", "backbones", "branch", "lesion_map", "masks", "pooling", "regions")
# Kernels are chosen by shape and round differently, so every batch is padded to one size.
_BATCH = {"cpu": 8, "cuda": 64}
_STREAMED = 32


class FeatureCache(RowCache):
    """Computes each static branch's features once per slice, across runs.

    A user's own extractor is never cached: no key could cover all that its code depends on.

    Args:
        model: The model, on the runtime's device.
        cohort: The slices.
        rows: The rows whose masks and features are computed at once, shared among the ranks.
        runtime: The device and precision.
    """

    kind, dtype = "features", torch.float32

    def __init__(
        self, model: Predictor, cohort: Cohort, rows: Sequence[int], runtime: Runtime
    ) -> None:
        self.network, self.runtime = model.network, runtime
        branches = {key: self.network.branches[key] for key in model.common_branches}
        sizes = {key: branch.features for key, branch in branches.items() if not branch.is_own}
        super().__init__(cohort, sizes, _BATCH[runtime.device.type])
        self.batcher = Batcher(cohort, needs_of(model), rows)
        self._identities = {key: self._identity(key) for key in sizes}
        self.fill(rows)

    def _identity(self, key: str) -> str:
        branch = self.network.branches[key]
        spec, descriptors = branch.spec, () if branch.has_weights else ("descriptors",)
        code = code_hash("imaging", *(f"models/{name}.py" for name in _MODELS), *descriptors)
        pooling = (spec.pooling, spec.lung_pooling, (branch.taps and spec.stages) or None)
        settings = (branch.name, sorted(spec.options.items()), pooling, branch.size)
        region = (spec.region, spec.lung_pooling and spec.mask, self.network.spec.canvas)
        arithmetic = (self.runtime.precision, self.runtime.device.type)
        return digest(code, settings, region, weights_hash(branch.extractor), arithmetic)

    def key(self, name: str, row: int) -> str:
        """Return what one branch's features of one slice depend on."""
        names, masks = self.network.branches[name].spec.masks.values(), self.batcher.masks
        used = [masks.key(mask, row) for mask in names] if masks else []
        return digest(self._identities[name], self.cohort.addresses[row][1], used)

    def compute(self, names: list[str], rows: list[int]) -> dict[str, Tensor]:
        """Extract several branches together, so that they can share a backbone."""
        padded = self._extract(names, rows + rows[:1] * (self.batch - len(rows)))
        return {key: values[: len(rows)] for key, values in padded.items()}

    def _extract(self, keys: list[str], rows: list[int]) -> dict[str, Tensor]:
        return self.runtime.apply(
            lambda slices, masks, _, columns: self.network.extract(slices, keys, masks, columns),
            self.batcher(rows),
        )

    def completed(self, batch: Batch) -> Batch:
        """Return a batch with the cached branches' features."""
        rows = batch.rows.tolist()
        return batch._replace(features={key: self.read(key, rows) for key in self.sizes})

    def batch_of(self, rows: Sequence[int]) -> Batch:
        """Return rows as a completed batch. It has no pixels or masks if no branch needs them."""
        is_known = self.sizes.keys() == self.network.branches.keys()
        return self.completed(self.batcher(rows, pixels=not is_known))

    def stream(self, key: str, rows: Sequence[int]) -> Iterator[Tensor]:
        """Yield any branch's features for some rows, a few at a time, on the device."""
        for start in range(0, len(rows), _STREAMED):
            batch_rows = list(rows[start : start + _STREAMED])
            if key in self.sizes:
                yield self.read(key, batch_rows).to(self.runtime.device)
            else:
                yield self._extract([key], batch_rows)[key]
