"""The patient level, and metrics for each class and for ordered classes."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from covnet.evaluation.classification import rescaled
from covnet.evaluation.intervals import Metric, from_counts
from covnet.evaluation.metrics import confusions, estimates
from covnet.inference.table import DECIMALS, class_numbers, probability_columns

BY_CLASS = ("sensitivity", "specificity", "auc")


def patient_table(scans: pd.DataFrame, classes: Sequence[str], *, ordered: bool) -> pd.DataFrame:
    """Return a row for each patient of each fold.

    With two classes, a patient is positive if any scan is, and gets the answer of the scan that
    is most likely positive. With more, the probabilities are the mean over the scans, and the
    label is the highest of ordered classes, or else the most frequent.
    """
    scans = scans.reset_index(drop=True)
    owner = scans.groupby([key for key in ("fold", "patient") if key in scans], sort=False).ngroup()
    numbers = pd.Series(class_numbers(scans["label"], classes)).groupby(owner)
    by_rank = ordered or len(classes) == 2
    label = numbers.max() if by_rank else numbers.agg(lambda own: own.mode().iloc[0])
    if len(classes) == 2:
        patients = scans.loc[scans["margin"].groupby(owner).idxmax()].reset_index(drop=True)
    else:
        patients, columns = (
            scans[~owner.duplicated()].reset_index(drop=True),
            probability_columns(classes),
        )
        patients[columns] = scans[columns].groupby(owner).mean().round(DECIMALS).to_numpy()
        patients["predicted"] = np.array(classes)[patients[columns].to_numpy().argmax(1)]
    patients["label"] = np.array(classes)[label.to_numpy()]
    patients["slices"] = scans["slices"].groupby(owner).sum().to_numpy()
    patients.insert(2, "scans", owner.value_counts().sort_index().to_numpy())
    return patients.drop(columns="scan")


def by_class(table: pd.DataFrame, classes: Sequence[str]) -> dict[str, dict[str, Metric]]:
    """Return the sensitivity, specificity and AUC of each class against the rest."""
    found = {}
    for name in classes:
        own = table[["patient"]].assign(
            **{c: np.where(table[c] == name, name, f"not {name}") for c in ("label", "predicted")}
        )
        if "margin" in table:
            own["margin"] = table["margin"] * (1 if name == classes[-1] else -1)
        each = estimates(own.assign(**{f"p_{name}": table[f"p_{name}"]}), [f"not {name}", name])
        found[name] = {metric: each[metric].metric() for metric in BY_CLASS}
    return found


def of_grades(table: pd.DataFrame, classes: Sequence[str]) -> dict[str, Metric]:
    """Return Cohen's kappa with quadratic weights, and the mean error in grades."""
    counts, places = confusions(table, classes), np.arange(len(classes))
    steps, rows = np.abs(places - places[:, None]), counts.sum((1, 2))

    def halved_kappa(m: np.ndarray) -> np.ndarray:  # on a scale of 0 to 1, as intervals need
        by_chance = m.sum(-1)[..., None] * m.sum(-2)[..., None, :] / m.sum((-2, -1), keepdims=True)
        return np.asarray(
            1 - (m * steps**2).sum((-2, -1)) / (by_chance * steps**2).sum((-2, -1)) / 2
        )

    def error(m: np.ndarray) -> np.ndarray:
        return np.asarray((m * steps).sum((-2, -1)) / m.sum((-2, -1)) / steps.max())

    unbounded = np.full(len(rows), np.inf)
    kappa = from_counts(counts, halved_kappa, unbounded, "there is one grade only").metric()
    mean_error = from_counts(counts, error, unbounded, "no slices").metric()
    return {
        "weighted_kappa": rescaled(kappa, 2, -1),
        "grade_error": rescaled(mean_error, int(steps.max()), 0),
    }
