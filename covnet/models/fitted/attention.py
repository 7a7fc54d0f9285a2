"""A head that learns from whole scans, by attention over their slices (Ilse et al. 2018)."""

from functools import lru_cache
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from covnet.models.fitted.head import FeatureFile, FittedHead

_HIDDEN = 32
_SCANS_PER_STEP = 8
_MIN_STEPS, _MIN_EPOCHS = 600, 20
# The learning rate is this over the root of the number of features, so that a step moves the
# logits by the same amount for any number of features.
_RATE = 0.15
_MAX_VALUES_IN_MEMORY = 10**8
_DEFAULT_L2 = 1e-3


class ScanAttention(FittedHead):
    """A linear classifier over the mean of a scan's slices, weighted by learned attention.

    Being linear, it gives each slice logits of its own, whose weighted mean is the scan's. So a
    scan can have any number of slices, in any number of batches.
    """

    title = "a linear classifier over each scan, pooled by learned attention"
    settings = ("l2",)
    tensors = ("coefficients", "intercepts", "keys", "query")
    coefficients: Tensor
    intercepts: Tensor
    keys: Tensor
    query: Tensor

    def fit(self, features: FeatureFile, labels: np.ndarray, weights: np.ndarray, seed: int) -> Any:
        """Train with Adam, with a few scans in memory at a time. Rows have their scan's label."""
        owner = np.arange(features.rows) if features.scans is None else features.scans
        scans = list(map(np.asarray, pd.Series(owner).groupby(owner).indices.values()))
        truth, balance = torch.tensor([labels[rows[0]] for rows in scans]), torch.tensor(weights)
        is_small = features.rows * features.width <= _MAX_VALUES_IN_MEMORY

        @lru_cache(maxsize=len(scans) if is_small else 0)
        def slices_of(scan: int) -> Tensor:
            return torch.from_numpy(features.read(scans[scan]))

        generator = torch.Generator().manual_seed(seed)
        parameters = {
            "coefficients": torch.zeros(self.classes, features.width),
            "intercepts": torch.zeros(self.classes),
            "keys": torch.randn(_HIDDEN, features.width, generator=generator) / features.width**0.5,
            "query": torch.randn(_HIDDEN, generator=generator) / _HIDDEN**0.5,
        }
        optimizer = torch.optim.Adam(
            [tensor.requires_grad_() for tensor in parameters.values()], _RATE / features.width**0.5
        )
        steps = max(_MIN_STEPS, _MIN_EPOCHS * len(scans) // _SCANS_PER_STEP)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
        with torch.enable_grad():
            for _ in range(steps):
                chosen = torch.randperm(len(scans), generator=generator)[:_SCANS_PER_STEP]
                batch = [slices_of(scan) for scan in chosen.tolist()]
                x, sizes = torch.cat(batch), list(map(len, batch))
                scores = _attention(x, parameters["keys"], parameters["query"]).split(sizes)
                shares = torch.block_diag(*(scan.softmax(0) for scan in scores))
                logits = shares @ x @ parameters["coefficients"].T + parameters["intercepts"]
                losses = torch.nn.functional.cross_entropy(logits, truth[chosen], reduction="none")
                size = sum(parameters[name].square().sum() for name in ("coefficients", "keys"))
                optimizer.zero_grad()
                (
                    (losses * balance[truth[chosen]]).mean() + (self.spec.l2 or _DEFAULT_L2) * size
                ).backward()
                optimizer.step()
                schedule.step()
        self._store(**{name: tensor.detach() for name, tensor in parameters.items()})

    def scores(self, features: Tensor) -> Tensor:
        """Return each slice's logits."""
        return features @ self.coefficients.T + self.intercepts

    def attention(self, features: Tensor) -> Tensor:
        """Return (B,) scores, whose softmax over a scan gives its slices' weights."""
        with torch.autocast(features.device.type, enabled=False):
            return _attention(features.float(), self.keys, self.query)


def _attention(features: Tensor, keys: Tensor, query: Tensor) -> Tensor:
    return (features @ keys.T).tanh() @ query
