"""The scan and patient levels, and metrics for each class and for ordered classes."""

from collections.abc import Sequence
from typing import cast

import numpy as np
import pandas as pd

from covnet.data.labelling import common_labels, is_inferred
from covnet.evaluation.classification import rescaled
from covnet.evaluation.intervals import Metric, from_counts
from covnet.evaluation.metrics import confusions, estimates, possible_confusions
from covnet.inference.decision import Decision
from covnet.inference.table import DECIMALS, probability_columns, reweighted

BY_CLASS = ("sensitivity", "specificity", "auc")


def scan_table(
    slices: pd.DataFrame,
    classes: Sequence[str],
    decisions: Sequence[Decision],
    columns: Sequence[str],
    *,
    ordered: bool,
) -> pd.DataFrame:
    """Return a row for each scan, by the decision of its fold.

    A split by slice can divide a scan among folds. It then counts in that of its first slice.
    """
    kept = [*columns, *(["fold"] if "fold" in slices else [])]
    first = slices.drop_duplicates("scan").set_index("scan")[kept]
    folds = slices["scan"].map(first["fold"]) if "fold" in slices else np.zeros(len(slices), int)
    tables = [
        decisions[cast("int", fold)].scan_table(own, classes, ordered=ordered)
        for fold, own in slices.groupby(folds)
    ]
    return pd.concat(tables, ignore_index=True).join(first, on="scan")


def patient_table(
    scans: pd.DataFrame, classes: Sequence[str], decisions: Sequence[Decision], *, ordered: bool
) -> pd.DataFrame:
    """Return a row for each patient. An inferred group is no patient, so its scans stay apart.

    With two classes, a patient gets the answer of the scan that is most likely positive. With
    more, the probabilities are the mean over the scans.
    """
    scans = scans.reset_index(drop=True)
    apart = scans["scan"].where(is_inferred(scans["patient"]), "")
    owner = scans.groupby(["patient", apart], sort=False).ngroup()
    if len(classes) == 2:
        patients = scans.loc[scans["margin"].groupby(owner).idxmax()].reset_index(drop=True)
    else:
        patients, columns = scans[~owner.duplicated()].copy(), probability_columns(classes)
        risks = scans[columns].to_numpy()
        own = [
            reweighted(row, decisions[fold].scan_factors, -1)
            for row, fold in zip(risks, scans.get("fold", 0 * owner), strict=True)
        ]
        called = pd.DataFrame(own).groupby(owner).mean().round(DECIMALS).to_numpy().argmax(1)
        patients[columns] = scans[columns].groupby(owner).mean().round(DECIMALS).to_numpy()
        patients["predicted"] = np.array(classes)[called]
    labels = common_labels(scans.assign(owner=owner), "owner", classes, ordered=ordered)
    patients["label"] = labels.to_numpy()
    patients["slices"] = scans["slices"].groupby(owner).sum().to_numpy()
    patients.insert(2, "scans", owner.value_counts().sort_index().to_numpy())
    return patients.drop(columns="scan").reset_index(drop=True)


def by_class(table: pd.DataFrame, classes: Sequence[str]) -> dict[str, dict[str, Metric]]:
    """Return the sensitivity, specificity and AUC of each class against the rest."""
    found = {}
    for name in classes:
        own = table.filter(["patient", "fold"]).assign(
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
    steps = np.abs(places - places[:, None])

    def halved_kappa(m: np.ndarray) -> np.ndarray:  # on a scale of 0 to 1, as intervals need
        by_chance = m.sum(-1)[..., None] * m.sum(-2)[..., None, :] / m.sum((-2, -1), keepdims=True)
        return np.asarray(
            1 - (m * steps**2).sum((-2, -1)) / (by_chance * steps**2).sum((-2, -1)) / 2
        )

    def error(m: np.ndarray) -> np.ndarray:
        return np.asarray((m * steps).sum((-2, -1)) / m.sum((-2, -1)) / steps.max())

    possible, inflation = possible_confusions(counts), estimates(table, classes)["auc"].inflation
    kappa, mean_error = (
        from_counts(counts, score, possible, "there is one grade only", inflation).metric()
        for score in (halved_kappa, error)
    )
    return {
        "weighted_kappa": rescaled(kappa, 2, -1),
        "grade_error": rescaled(mean_error, int(steps.max()), 0),
    }
