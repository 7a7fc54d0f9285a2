"""Logistic regression, with a penalty and weights that folds of patients or hospitals choose."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from covnet.models.fitted.head import FeatureFile, FittedHead

_PENALTIES = 10.0 ** np.arange(-1, -5.1, -0.5)  # The strongest penalty comes first.
_FOLDS, _WITHOUT_FOLDS = 5, 3e-3
_SHRINKING = (0.3, 0.03)  # These factors on a branch's features are tried.
_STEPS, _STEPS_FOR_CHOICE = 300, 50
_MAX_CHOICE_VALUES = 10**7  # The penalty is chosen on at most this many feature values.
_MAX_BATCH_VALUES = 5 * 10**7

Batches = Callable[[], Iterator[tuple[np.ndarray, np.ndarray]]]
"""Yields features with their labels, as often as it is called."""


class _Trial(NamedTuple):
    """Each fold's AUC and solution, under some factors on the features and a penalty."""

    aucs: np.ndarray
    solutions: list[np.ndarray]
    scale: np.ndarray
    penalty: float


class Logistic(FittedHead):
    """A linear softmax classifier. It stores no training features, and takes any number."""

    title = "logistic regression"
    settings = ("l2", "tolerance")
    tensors = ("coefficients", "intercepts", "penalty", "branch_factors")
    coefficients: Tensor
    intercepts: Tensor
    penalty: Tensor
    branch_factors: Tensor
    """The factor on each branch's features that the search chose. Empty if it is not known."""

    def fit(self, features: FeatureFile, labels: np.ndarray, weights: np.ndarray, seed: int) -> Any:
        """Choose the penalty, then fit to all rows with a bounded number in memory."""
        groups = np.arange(features.rows) if features.groups is None else features.groups
        penalty, scale = self.spec.l2, np.ones(features.width, np.float32)
        if not penalty:
            penalty, scale = self._choose(features, labels, weights, groups)
        count = -(-features.rows * features.width // _MAX_BATCH_VALUES)
        parts = np.array_split(np.arange(features.rows), count)
        whole = [(features.read() * scale, labels)] if count == 1 else None

        def batches() -> Iterator[tuple[np.ndarray, np.ndarray]]:
            yield from whole or ((features.read(rows) * scale, labels[rows]) for rows in parts)

        solution = _minimise(
            batches, weights, penalty, np.zeros((features.width + 1, self.classes))
        )
        self._store(
            coefficients=solution[:-1].T * scale,
            intercepts=solution[-1],
            penalty=penalty,
            branch_factors=scale[np.cumsum(features.blocks) - 1],
        )

    def _choose(
        self, features: FeatureFile, labels: np.ndarray, weights: np.ndarray, groups: np.ndarray
    ) -> tuple[float, np.ndarray]:
        """Return the penalty, and a factor for each feature, with the best AUC on other groups.

        The AUC decides, and not the loss: a strong penalty shrinks the logits, which raises the
        loss but which calibration undoes. A weak penalty gains within a hospital and loses at
        others, so `tolerance` can ask for a clear gain before one is taken.
        """
        from sklearn.model_selection import StratifiedGroupKFold

        size = min(features.rows, max(_MAX_CHOICE_VALUES // features.width, 1000))
        rows = np.sort(np.random.default_rng(0).permutation(features.rows)[:size])
        x, y, groups = features.read(rows), labels[rows], groups[rows]
        scale = np.ones(features.width, np.float32)
        if (count := min(_FOLDS, *(len(np.unique(groups[y == k])) for k in np.unique(y)))) < 2:
            return _WITHOUT_FOLDS, scale
        folds = list(StratifiedGroupKFold(count, shuffle=True, random_state=0).split(x, y, groups))

        def tried(scale: np.ndarray, penalty: float, starts: list[np.ndarray]) -> _Trial:
            trial = _Trial(np.zeros(count), [], scale, penalty)
            for at, (train, test) in enumerate(folds):
                training = [(x[train] * scale, y[train])].__iter__
                solution = _minimise(training, weights, penalty, starts[at], _STEPS_FOR_CHOICE)
                trial.aucs[at] = _mean_auc(x[test] * scale @ solution[:-1] + solution[-1], y[test])
                trial.solutions.append(solution)
            return trial

        def beats(one: _Trial, other: _Trial) -> bool:
            error = one.aucs.std(ddof=1) / np.sqrt(count)
            return bool(one.aucs.mean() - self.spec.tolerance * error > other.aucs.mean())

        def with_best_penalty(scale: np.ndarray) -> _Trial:
            starts, path = [np.zeros((features.width + 1, self.classes))] * count, list[_Trial]()
            for penalty in _PENALTIES:
                path.append(tried(scale, penalty, path[-1].solutions if path else starts))
            best = max(path, key=lambda trial: trial.aucs.mean())
            return next(trial for trial in path if not beats(best, trial))

        chosen = first = with_best_penalty(scale)
        # A branch is turned down where that helps, so that it cannot spoil a better one.
        owners = np.repeat(np.arange(len(features.blocks)), features.blocks)
        for _ in range(len(features.blocks) - 1):
            trials = [
                tried(scale, chosen.penalty, chosen.solutions)
                for branch in np.unique(owners[chosen.scale == 1])
                for factor in _SHRINKING
                for scale in [np.where(owners == branch, np.float32(factor), chosen.scale)]
            ]
            if not beats(best := max(trials, key=lambda trial: trial.aucs.mean()), chosen):
                break
            chosen = best
        chosen = chosen if chosen is first else with_best_penalty(chosen.scale)
        return float(chosen.penalty), chosen.scale

    def method(self) -> str:
        """Return how the penalty was set."""
        if self.spec.l2:
            return f"Its L2 penalty was fixed at {self.spec.l2:g}."
        search = "Its L2 penalty was chosen by the AUC in cross-validation within the training set"
        if len(self.branch_factors) > 1:
            factors = " or ".join(map(str, _SHRINKING))
            search += f", which could also scale a branch's features down by a factor of {factors}"
        rule = f" A change had to gain over {self.spec.tolerance:g} times its standard error."
        return f"{search}.{rule * bool(self.spec.tolerance)}"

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
    inside, outside = ((ranks * side).sum(0) / side.sum(0) for side in (members, ~members))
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
    batches: Batches, weights: np.ndarray, penalty: float, start: np.ndarray, steps: int = _STEPS
) -> np.ndarray:
    from scipy.optimize import minimize

    def objective(flat: np.ndarray) -> tuple[float, np.ndarray]:
        loss, gradient = _loss(batches, weights, penalty, flat.reshape(start.shape))
        return loss, gradient.ravel()

    options = {"maxiter": steps, "ftol": 1e-8}
    result = minimize(objective, start.ravel(), jac=True, method="L-BFGS-B", options=options)
    return np.asarray(result.x).reshape(start.shape)
