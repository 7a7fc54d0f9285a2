"""How well a predictions table tells the classes apart."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from scipy.stats import rankdata

from covnet.evaluation.intervals import Estimate, from_counts
from covnet.inference.table import class_numbers, ranked_classes


def confusions(table: pd.DataFrame, classes: Sequence[str]) -> np.ndarray:
    """Return a (patients, true, predicted) array of counts."""
    patient, names = pd.factorize(table["patient"])
    truth, predicted = (class_numbers(table[c], classes) for c in ("label", "predicted"))
    counts = np.zeros((len(names), len(classes), len(classes)))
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


def estimates(table: pd.DataFrame, classes: Sequence[str]) -> dict[str, Estimate]:
    """Estimate the metrics of a table with `patient`, `label`, `predicted` and `p_<class>`.

    With two classes the last is the positive one. With more, each metric but accuracy is the mean
    over classes of that class against the rest.
    """
    counts = confusions(table, classes)
    everyone, true, called = counts.sum((1, 2)), counts.sum(2), counts.sum(1)
    absent = [name for name, count in zip(classes, true.sum(0), strict=True) if not count]
    no_class = f"no slice of {', '.join(absent)}"
    never = "a class was never predicted"
    scores = {"accuracy": (lambda m: _hits(m).sum(-1) / m.sum((-2, -1)), everyone, "no slices")}
    scores["balanced_accuracy"] = (lambda m: _recall(m).mean(-1), everyone, no_class)
    if len(classes) == 2:
        scores |= {
            "sensitivity": (lambda m: _recall(m)[..., 1], true[:, 1], no_class),
            "specificity": (lambda m: _recall(m)[..., 0], true[:, 0], no_class),
            "ppv": (lambda m: _precision(m)[..., 1], called[:, 1], never),
            "npv": (lambda m: _precision(m)[..., 0], called[:, 0], never),
            "f1": (lambda m: _f1(m)[..., 1], everyone - counts[:, 0, 0], no_class),
        }
    else:
        scores |= {
            "sensitivity": (lambda m: _recall(m).mean(-1), everyone, no_class),
            "specificity": (lambda m: _specificity(m).mean(-1), everyone, no_class),
            "ppv": (lambda m: _precision(m).mean(-1), everyone, never),
            "npv": (lambda m: _npv(m).mean(-1), everyone, "one class was always predicted"),
            "f1": (lambda m: _f1(m).mean(-1), everyone, no_class),
        }
    found = {name: from_counts(counts, *score) for name, score in scores.items()}
    auc = Estimate(np.nan, np.empty(0), 0, no_class) if absent else _auc(table, classes)
    return {"accuracy": found.pop("accuracy"), "auc": auc, **found}


def mean_rate(table: pd.DataFrame, classes: Sequence[str]) -> Estimate:
    """Estimate the mean of sensitivity and specificity, of which Youden's index is a rescaling."""
    counts = confusions(table, classes)
    return from_counts(
        counts,
        lambda m: (_recall(m) + _specificity(m)).mean(-1) / 2,
        counts.sum((1, 2)),
        "a class has no slice",
    )


def ranking_scores(table: pd.DataFrame, classes: Sequence[str]) -> dict[str, np.ndarray]:
    """Return the scores that an ROC curve ranks by: the positive class's, or every class's."""
    if "margin" in table:
        return {classes[-1]: table["margin"].to_numpy()}
    return {name: table[f"p_{name}"].to_numpy() for name in ranked_classes(classes)}


def _auc(table: pd.DataFrame, classes: Sequence[str]) -> Estimate:
    patient = pd.factorize(table["patient"])[0]
    values, left_out = zip(
        *(
            _one_against_rest(scores, (table["label"] == name).to_numpy(), patient)
            for name, scores in ranking_scores(table, classes).items()
        ),
        strict=True,
    )
    value = float(np.mean(values))
    # An AUC compares pairs, so it can be more precise than a share of as many slices.
    units = np.inf if 0 < value < 1 else len(table)
    return Estimate(value, np.mean(left_out, 0), units, "")


def _beaten(scores: np.ndarray, among: np.ndarray) -> np.ndarray:
    """Count, for each of the scores `among`, the other scores below it. A tie counts half."""
    return np.asarray(rankdata(scores)[among] - rankdata(scores[among]))


def _one_against_rest(
    scores: np.ndarray, positive: np.ndarray, patient: np.ndarray
) -> tuple[float, np.ndarray]:
    """Return the AUC, and the AUC without each patient, from one ranking."""
    patients = patient.max() + 1
    positives = np.bincount(patient[positive], minlength=patients)
    negatives = np.bincount(patient[~positive], minlength=patients)
    wins = _beaten(scores, positive)
    involved = np.bincount(patient[positive], wins, patients) + np.bincount(
        patient[~positive], _beaten(-scores, ~positive), patients
    )
    for mixed in np.flatnonzero(positives * negatives):  # their own pairs were counted twice
        own = patient == mixed
        involved[mixed] -= _beaten(scores[own], positive[own]).sum()
    pairs = (positives.sum() - positives) * (negatives.sum() - negatives)
    with np.errstate(divide="ignore", invalid="ignore"):
        return wins.sum() / (positives.sum() * negatives.sum()), (wins.sum() - involved) / pairs
