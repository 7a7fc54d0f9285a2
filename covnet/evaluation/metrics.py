"""How well a predictions table tells the classes apart."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from covnet.evaluation.intervals import Estimate, from_counts, typical_size
from covnet.evaluation.ranking import auc, patient_numbers
from covnet.inference.table import class_numbers, ranked_classes

Score = Callable[[np.ndarray], np.ndarray]


def confusions(table: pd.DataFrame, classes: Sequence[str]) -> np.ndarray:
    """Return a (patients, true, predicted) array of counts."""
    patient = patient_numbers(table)
    truth, predicted = (class_numbers(table[c], classes) for c in ("label", "predicted"))
    counts = np.zeros((patient.max() + 1, len(classes), len(classes)))
    np.add.at(counts, (patient, truth, predicted), 1)
    return counts


def _hits(matrix: np.ndarray) -> np.ndarray:
    return np.diagonal(matrix, axis1=-2, axis2=-1)


def _recall(matrix: np.ndarray) -> np.ndarray:
    return np.asarray(_hits(matrix) / matrix.sum(-1))


def _precision(matrix: np.ndarray) -> np.ndarray:
    return np.asarray(_hits(matrix) / matrix.sum(-2))


def _f1(matrix: np.ndarray) -> np.ndarray:
    return np.asarray(2 * _hits(matrix) / (matrix.sum(-1) + matrix.sum(-2)))


def _specificity(matrix: np.ndarray) -> np.ndarray:
    others = matrix.sum((-2, -1))[..., None] - matrix.sum(-1)
    return np.asarray(1 - (matrix.sum(-2) - _hits(matrix)) / others)


def _npv(matrix: np.ndarray) -> np.ndarray:
    not_called = matrix.sum((-2, -1))[..., None] - matrix.sum(-2)
    return np.asarray(1 - (matrix.sum(-1) - _hits(matrix)) / not_called)


def possible_confusions(counts: np.ndarray) -> np.ndarray:
    """Return the counts of a typical patient of each class, all of whose rows get one answer."""
    classes = counts.shape[-1]
    cells = np.eye(classes**2).reshape(-1, classes, classes)
    return np.asarray(cells * typical_size(counts.sum(2))[:, None])


def fold_inflation(table: pd.DataFrame, area: float) -> float:
    """Return the factor by which a cross-validation's variance exceeds that of one test set.

    Two patients of different folds each help to train the model that scores the other. Where the
    models fit nothing but noise, that doubles the variance. It fades as they find a real signal.
    """
    if "fold" not in table or table["fold"].nunique() < 2 or not np.isfinite(area):
        return 1.0
    return 1 + min(2 * (1 - area), 1) ** 2


def estimates(table: pd.DataFrame, classes: Sequence[str]) -> dict[str, Estimate]:
    """Estimate the metrics of a table with `patient`, `label`, `predicted` and `p_<class>`.

    With two classes the last is the positive one. With more, each metric but accuracy is the mean
    over classes of that class against the rest. `mean_rate` is the mean of sensitivity and
    specificity, of which Youden's index is a rescaling.
    """
    counts = confusions(table, classes)
    absent = [name for name, count in zip(classes, counts.sum((0, 2)), strict=True) if not count]
    no_class, never = f"no slice of {', '.join(absent)}", "a class was never predicted"

    def overall(by_class: Score) -> Score:
        return lambda m: by_class(m)[..., -len(ranked_classes(classes)) :].mean(-1)

    scores: dict[str, tuple[Score, str]] = {
        "accuracy": (lambda m: _hits(m).sum(-1) / m.sum((-2, -1)), "no slices"),
        "balanced_accuracy": (lambda m: _recall(m).mean(-1), no_class),
        "sensitivity": (overall(_recall), no_class),
        "specificity": (overall(_specificity), no_class),
        "ppv": (overall(_precision), never),
        "npv": (overall(_npv), "one class was always predicted"),
        "f1": (overall(_f1), no_class),
        "mean_rate": (lambda m: (_recall(m) + _specificity(m)).mean(-1) / 2, no_class),
    }
    area = auc(table, classes, no_class if absent else "no fold has two classes to rank")
    possible, inflation = possible_confusions(counts), fold_inflation(table, area.value)
    found = {
        name: from_counts(counts, score, possible, reason, inflation)
        for name, (score, reason) in scores.items()
    }
    return {"accuracy": found.pop("accuracy"), "auc": replace(area, inflation=inflation), **found}
