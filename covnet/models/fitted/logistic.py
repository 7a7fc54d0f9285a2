"""Logistic regression, with a penalty that folds of whole patients or hospitals choose."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from torch import Tensor

from covnet.models.fitted.head import FeatureFile, FittedHead

_PENALTIES = 10.0 ** np.arange(-1, -4.1, -0.5)  # from the strongest to the weakest
_FOLDS = 5
_MAX_CHOICE_VALUES = 10**7  # the penalty is chosen on at most this many feature values
_MAX_BATCH_VALUES = 5 * 10**7

Batches = Callable[[], Iterator[tuple[np.ndarray, np.ndarray]]]
"""Yields features with their labels, as often as it is called."""


class Logistic(FittedHead):
    """A linear softmax classifier. It stores no training features, and takes any number."""

    title = "logistic regression"
    tensors = ("coefficients", "intercepts", "penalty")
    coefficients: Tensor
    intercepts: Tensor
    penalty: Tensor

    def fit(self, features: FeatureFile, labels: np.ndarray, weights: np.ndarray, seed: int) -> Any:
        """Choose the penalty, then fit to all rows with a bounded number in memory."""
        groups = np.arange(features.rows) if features.groups is None else features.groups
        penalty = self.spec.l2 or self._choose(features, labels, weights, groups)
        count = -(-features.rows * features.width // _MAX_BATCH_VALUES)
        parts = np.array_split(np.arange(features.rows), count)
        whole = [(features.read(), labels)] if count == 1 else None

        def batches() -> Iterator[tuple[np.ndarray, np.ndarray]]:
            yield from whole or ((features.read(rows), labels[rows]) for rows in parts)

        solution = _minimise(
            batches, weights, penalty, np.zeros((features.width + 1, self.classes))
        )
        self._store(coefficients=solution[:-1].T, intercepts=solution[-1], penalty=penalty)

    def _choose(
        self, features: FeatureFile, labels: np.ndarray, weights: np.ndarray, groups: np.ndarray
    ) -> float:
        """Return the strongest penalty whose AUC on other groups is near the best's.

        Near means within one standard error. Weaker penalties gain little within a hospital, and
        lose at others. A loss would punish strong ones for a scale that calibration puts right.
        """
        from sklearn.model_selection import StratifiedGroupKFold

        size = min(features.rows, max(_MAX_CHOICE_VALUES // features.width, 1000))
        rows = np.sort(np.random.default_rng(0).permutation(features.rows)[:size])
        x, y, groups = features.read(rows), labels[rows], groups[rows]
        folds = min(_FOLDS, *(len(np.unique(groups[y == k])) for k in np.unique(y)))
        if folds < 2:
            return float(np.median(_PENALTIES))
        areas = np.zeros((folds, len(_PENALTIES)))
        splitter = StratifiedGroupKFold(folds, shuffle=True, random_state=0)
        for fold, (train, test) in enumerate(splitter.split(x, y, groups)):
            solution = np.zeros((features.width + 1, self.classes))
            training = [(x[train], y[train])]
            for at, penalty in enumerate(_PENALTIES):
                solution = _minimise(training.__iter__, weights, penalty, solution)
                areas[fold, at] = _mean_auc(x[test] @ solution[:-1] + solution[-1], y[test])
        best = areas[:, areas.mean(0).argmax()]
        near = areas.mean(0) >= best.mean() - best.std(ddof=1) / np.sqrt(folds)
        return float(_PENALTIES[near.argmax()])

    def scores(self, features: Tensor) -> Tensor:
        """Return the logits."""
        return features.double() @ self.coefficients.T + self.intercepts


def _mean_auc(logits: np.ndarray, labels: np.ndarray) -> float:
    """Return the mean AUC of each class that occurs against the rest; 0.5 if there is no rest."""
    from scipy.special import log_softmax
    from scipy.stats import rankdata

    logs, present = log_softmax(logits, 1), np.unique(labels)
    if len(present) < 2:
        return 0.5
    ranks, members = rankdata(logs[:, present], axis=0), labels[:, None] == present
    inside, outside = ((ranks * own).sum(0) / own.sum(0) for own in (members, ~members))
    return float(np.mean(0.5 + (inside - outside) / len(labels)))


def _loss(
    batches: Batches, weights: np.ndarray, penalty: float, solution: np.ndarray
) -> tuple[float, np.ndarray]:
    """Return the weighted mean cross-entropy plus the penalty, and its gradient."""
    from scipy.special import log_softmax

    total, mass, gradient = 0.0, 0.0, np.zeros_like(solution)
    for x, y in batches():
        logs = log_softmax(x @ solution[:-1].astype(np.float32) + solution[-1], 1)
        errors = (np.exp(logs) - np.eye(len(weights))[y]) * weights[y, None]
        total, mass = total - weights[y] @ logs[np.arange(len(y)), y], mass + weights[y].sum()
        gradient += np.vstack([x.T @ errors.astype(np.float32), errors.sum(0)])
    gradient /= mass
    gradient[:-1] += 2 * penalty * solution[:-1]
    return total / mass + penalty * np.square(solution[:-1]).sum(), gradient


def _minimise(
    batches: Batches, weights: np.ndarray, penalty: float, start: np.ndarray
) -> np.ndarray:
    from scipy.optimize import minimize

    def objective(flat: np.ndarray) -> tuple[float, np.ndarray]:
        loss, gradient = _loss(batches, weights, penalty, flat.reshape(start.shape))
        return loss, gradient.ravel()

    options = {"maxiter": 300, "ftol": 1e-8}
    found = minimize(objective, start.ravel(), jac=True, method="L-BFGS-B", options=options)
    return np.asarray(found.x).reshape(start.shape)
