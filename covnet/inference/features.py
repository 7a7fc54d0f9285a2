"""The cache of features from branches with nothing trainable ahead of them."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from covnet import ranks
from covnet.data.batches import Batch, Batcher
from covnet.data.cohort import Cohort
from covnet.inference.predictor import Predictor, needs_of
from covnet.inference.runtime import Runtime
from covnet.models.weights import weights_hash
from covnet.storage.cache import digest

# Raise this when a built-in extractor or region changes its results.
_VERSION = 2
# Kernels are chosen by shape and round differently, so every batch is padded to one size.
_BATCH = {"cpu": 8, "cuda": 64}
_STREAMED = 32


class FeatureCache:
    """Computes each static branch's features once per slice, across runs.

    A user's own extractor is never cached: no key could tell that its code has changed.

    Args:
        model: The model, on the runtime's device.
        cohort: The slices.
        rows: The rows whose masks and features are computed at once, shared among the ranks.
        runtime: The device and precision.
    """

    def __init__(
        self, model: Predictor, cohort: Cohort, rows: Sequence[int], runtime: Runtime
    ) -> None:
        self.network, self.cohort, self.runtime = model.network, cohort, runtime
        self.batcher = Batcher(cohort, needs_of(model), rows)
        self.cache, self.size = cohort.store.cache, _BATCH[runtime.device.type]
        self.branches = {
            key: self._identity(key)
            for key in model.common_branches
            if not self.network.branches[key].is_own
        }
        ranks.on_each(lambda: self._fill(ranks.share(rows)))

    def _identity(self, key: str) -> str:
        branch = self.network.branches[key]
        spec = branch.spec
        pooling = (spec.pooling, spec.lung_pooling, (branch.taps and spec.stages) or None)
        settings = (branch.name, sorted(spec.options.items()), pooling, branch.size)
        region = (spec.region, spec.lung_pooling and spec.mask, self.network.spec.canvas)
        arithmetic = (self.runtime.precision, self.runtime.device.type)
        return digest(_VERSION, settings, region, weights_hash(branch.extractor), arithmetic)

    def _key(self, branch: str, row: int) -> str:
        names, masks = self.network.branches[branch].spec.masks.values(), self.batcher.masks
        used = [masks.key(name, row) for name in names] if masks else []
        return digest(self.branches[branch], self.cohort.addresses[row][1], used)

    def _fill(self, rows: Sequence[int]) -> None:
        missing = {
            key: {row for row in rows if not self.cache.touch("features", self._key(key, row))}
            for key in self.branches
        }
        values = sum(len(missing[key]) * self.network.branches[key].features for key in missing)
        self.cache.reserve(values * 4 * ranks.world())
        pending = sorted(set[int]().union(*missing.values()))
        for start in ranks.progress(range(0, len(pending), self.size), "Features", "batch"):
            some = pending[start : start + self.size]
            self._compute([key for key in missing if not missing[key].isdisjoint(some)], some)

    def _extract(self, keys: list[str], rows: list[int]) -> dict[str, Tensor]:
        batch = self.batcher(rows).on(self.runtime.device)
        if keys[0] in self.network.clinical:
            return {keys[0]: self.network.encode(batch.columns)[keys[0]].to(self.runtime.device)}
        with self.runtime.inference():
            return self.network.extract(batch.slices, keys, batch.masks)

    def _compute(self, keys: list[str], rows: list[int]) -> dict[str, Tensor]:
        """Extract and store several branches together, so that they can share a backbone."""
        padded = self._extract(keys, rows + rows[:1] * (self.size - len(rows)))
        features = {key: values[: len(rows)].cpu() for key, values in padded.items()}
        for key, vectors in features.items():
            for row, vector in zip(rows, vectors, strict=True):
                self.cache.put("features", self._key(key, row), vector.numpy().tobytes())
        return features

    def _read(self, key: str, rows: list[int]) -> Tensor:
        entries = [
            self.cache.get("features", self._key(key, row))
            or self._compute([key], [row])[key].numpy().tobytes()
            for row in rows
        ]
        return torch.frombuffer(bytearray().join(entries), dtype=torch.float32).view(len(rows), -1)

    def completed(self, batch: Batch) -> Batch:
        """Return a batch with the cached branches' features. Lost or damaged entries are redone."""
        rows = batch.rows.tolist()
        return batch._replace(features={key: self._read(key, rows) for key in self.branches})

    def stream(self, key: str, rows: Sequence[int]) -> Iterator[Tensor]:
        """Yield any branch's features for some rows, a few at a time, on the device."""
        for start in range(0, len(rows), _STREAMED):
            some = list(rows[start : start + _STREAMED])
            if key in self.branches:
                yield self._read(key, some).to(self.runtime.device)
            else:
                yield self._extract([key], some)[key]
