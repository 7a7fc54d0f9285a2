"""What all fitted heads share."""

import math
from collections.abc import Sequence
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor, nn

from covnet.models.specs import HeadSpec


class FeatureFile:
    """A float32 matrix in a file, so that a head can be fitted to more rows than memory holds.

    Args:
        file: Where the rows go.
        width: The number of features.
        groups: The patient, or the hospital, of each row that will be added.
        scans: The scan of each.
        blocks: The number of features of each branch, if they lie side by side.
    """

    def __init__(
        self,
        file: IO[bytes],
        width: int,
        groups: np.ndarray | None = None,
        scans: np.ndarray | None = None,
        blocks: Sequence[int] = (),
    ) -> None:
        self.file, self.width, self.rows = file, width, 0
        self.groups, self.scans, self.blocks = groups, scans, list(blocks) or [width]

    def append(self, features: Tensor) -> None:
        """Add (B, width) rows."""
        self.file.seek(self.rows * self.width * 4)
        self.file.write(features.float().numpy(force=True).tobytes())
        self.rows += len(features)

    def read(self, rows: np.ndarray | None = None) -> np.ndarray:
        """Return some rows, or all."""
        wanted = range(self.rows) if rows is None else rows.tolist()
        matrix = np.empty((len(wanted), self.width), np.float32)
        for target, row in zip(matrix, wanted, strict=True):
            self.file.seek(row * self.width * 4)
            target[:] = np.frombuffer(self.file.read(self.width * 4), np.float32)
        return matrix


def squared_distances(first: Tensor, second: Tensor) -> Tensor:
    """Return the (len(first), len(second)) squared Euclidean distances."""
    lengths: Tensor = first.norm(dim=1)[:, None].square() + second.norm(dim=1).square()
    return lengths.addmm_(first, second.T, alpha=-2).clamp_min(0)


class FittedHead(nn.Module):
    """Maps (B, D) features to (B, classes) logits: the estimator's scores over a temperature.

    The temperature puts the scores of any estimator on the scale of logits. It does not change
    which class scores highest, so the head decides as its estimator does.

    To add a fitted head, extend this class, set `title`, `tensors` and `settings`, write `fit` and
    `scores`, and add it to the table in `models/heads.py`. `fit` fills the tensors with `_store`.
    If they hold the features of training slices, set `keeps_examples`.
    """

    inverse_temperature: Tensor
    tensors: tuple[str, ...]
    """The buffers that `fit` fills. Their shapes depend on the data."""
    title: str
    """Its name in a methods section."""
    settings: tuple[str, ...] = ()
    """The fields of `HeadSpec` that it reads."""
    takes_class_weights = True
    """Whether `fit` uses the weights of the classes."""
    keeps_examples = False
    """Whether its tensors hold the features of training slices, which are patient data."""
    max_examples = math.inf
    """The largest training set that it can be fitted to. A larger one is refused."""

    def __init__(self, features: int, classes: int, spec: HeadSpec) -> None:
        super().__init__()
        self.spec, self.classes = spec, classes
        self.register_buffer("inverse_temperature", torch.tensor(1.0))
        for name in self.tensors:
            self.register_buffer(name, torch.empty(0))
        self.register_load_state_dict_pre_hook(_take_shapes)  # type: ignore[no-untyped-call]

    def fit(self, features: FeatureFile, labels: np.ndarray, weights: np.ndarray, seed: int) -> Any:
        """Fit to the training set with a weight per class, and return the estimator."""
        raise NotImplementedError

    def learnt_shares(self, counts: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Return how much each class counts in `fit`, from its size and its weight."""
        return np.asarray(counts * weights if self.takes_class_weights else counts)

    def method(self) -> str:
        """Return sentences for a methods section on how `fit` works, beyond the head's title."""
        values = {name: getattr(self.spec, name) for name in self.settings}
        given = [f"{name} = {value:g}" for name, value in values.items() if value]
        return f"The head's settings were {', '.join(given)}." if given else ""

    def scores(self, features: Tensor) -> Tensor:
        """Return (B, classes) scores, of which the highest is the estimator's decision."""
        raise NotImplementedError

    def forward(self, features: Tensor) -> Tensor:
        """Return the logits."""
        with torch.autocast(features.device.type, enabled=False):
            return (self.scores(features.float()) * self.inverse_temperature).float()

    def fit_temperature(self, logits: Tensor, labels: Tensor, weights: Tensor) -> None:
        """Set the temperature that fits the validation set's logits best.

        The targets are softened as Platt's are, so that a set without errors gives a finite one.
        """
        from scipy.optimize import minimize_scalar

        smoothing = 1 / (labels.bincount()[labels, None] + self.classes)
        one_hot = nn.functional.one_hot(labels, self.classes)
        targets = (smoothing + one_hot * (1 - self.classes * smoothing)).double()

        def loss(log_factor: float) -> float:
            logs = (logits.double() * np.exp(log_factor)).log_softmax(1)
            return -float(((targets * logs).sum(1) * weights[labels]).mean())

        log_factor = minimize_scalar(loss, bounds=(-3, 8), method="bounded").x
        self.inverse_temperature *= float(np.exp(log_factor))

    def _store(self, **values: Any) -> None:
        for name, value in values.items():
            setattr(self, name, torch.as_tensor(value, device=self.inverse_temperature.device))


def _take_shapes(head: FittedHead, state: dict[str, Any], prefix: str, *_: Any) -> None:
    head._store(**{name: torch.empty_like(state[prefix + name]) for name in head.tensors})
