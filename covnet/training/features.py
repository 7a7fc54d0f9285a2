"""The cache of features from branches with nothing trainable ahead of them."""

import hashlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from covnet import ranks
from covnet.data.batches import Batch
from covnet.data.module import SliceData
from covnet.models import FusionNetwork
from covnet.storage.cache import digest
from covnet.training.hardware import Runtime

# Raise this when a built-in extractor or region changes its results.
_VERSION = 1
# Kernels are chosen by shape and round differently, so every batch is padded to one size.
_BATCH = {"cpu": 8, "cuda": 64}


def _weights_hash(module: nn.Module) -> str:
    sha = hashlib.sha256()
    for name, tensor in module.state_dict().items():
        sha.update(name.encode() + tensor.cpu().numpy().tobytes())
    return sha.hexdigest()


class FeatureCache:
    """Computes each static branch's features once per slice, across runs.

    A user's own extractor is never cached: no key could tell that its code has changed.
    """

    def __init__(self, network: FusionNetwork, data: SliceData, runtime: Runtime) -> None:
        self.network, self.runtime = network, runtime
        self.slices = data.slices()
        self.cache = data.store.cache
        self.fingerprints: list[str] = data.manifest["fingerprint"].tolist()
        self.size = _BATCH[runtime.device.type]
        self.branches = {
            key: self._identity(key)
            for key, branch in network.branches.items()
            if branch.static and not branch.is_own
        }

    def _identity(self, key: str) -> str:
        branch, network = self.network.branches[key], self.network
        spec = branch.spec
        pooling = (spec.stages, spec.lung_pooling) if spec.pooling == "stages" else spec.pooling
        settings = (branch.name, sorted(spec.options.items()), pooling, branch.size)
        region: tuple[object, ...] = (spec.region, spec.mask, network.spec.canvas)
        if spec.needs_unet and network.unet is not None:
            region += (network.spec.unet_canvas, _weights_hash(network.unet))
        arithmetic = (self.runtime.precision, self.runtime.device.type)
        return digest(_VERSION, settings, region, _weights_hash(branch.extractor), arithmetic)

    def _key(self, branch: str, row: int) -> str:
        return digest(self.branches[branch], self.fingerprints[row])

    def fill(self, rows: Sequence[int]) -> None:
        """Compute what the cache lacks for some manifest rows, shared among the ranks."""
        ranks.on_each(lambda: self._fill(ranks.share(rows)))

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

    def _compute(self, keys: list[str], rows: list[int]) -> dict[str, Tensor]:
        """Extract and store several branches together, so that they share a costly region."""
        padded = rows + rows[:1] * (self.size - len(rows))
        with self.runtime.inference():
            slices = self.slices[padded].slices.to(self.runtime.device)
            features = {
                k: v[: len(rows)].cpu() for k, v in self.network.extract(slices, keys).items()
            }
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
        features = torch.frombuffer(bytearray().join(entries), dtype=torch.float32)
        return features.view(len(rows), -1).to(self.runtime.device)

    def known(self, batch: Batch) -> dict[str, Tensor]:
        """Return the cached branches' features of a batch. Lost or damaged entries are redone."""
        return {key: self._read(key, batch.rows.tolist()) for key in self.branches}

    def stream(self, key: str, rows: Sequence[int]) -> Iterator[Tensor]:
        """Yield a branch's features for some rows, a few at a time."""
        for start in range(0, len(rows), 32):
            some = list(rows[start : start + 32])
            if key in self.branches:
                yield self._read(key, some)
            else:
                with self.runtime.inference():
                    slices = self.slices[some].slices.to(self.runtime.device)
                    features = self.network.extract(slices, [key])[key]
                yield features
