"""The results for each value of a column."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from covnet.columns import categories, is_numeric
from covnet.evaluation.classification import measure
from covnet.evaluation.grouping import subgroups_of
from covnet.evaluation.intervals import undefined
from covnet.evaluation.metrics import HEADLINE_METRICS
from covnet.evaluation.predictions import Predictions
from covnet.evaluation.small_cells import HIDDEN, divide

_SEVERAL = "several values"


def patient_values(scans: pd.DataFrame, values: pd.Series) -> pd.Series:
    """Return each patient's value in a column.

    Of numbers, such as ages, it is that of their first `scan` by name that has one. A patient whose
    scans are in different categories, such as two hospitals, belongs to neither.
    """
    order = scans["scan"].astype(str).sort_values(kind="stable").index
    first = values.where(values != "")[order].groupby(scans["patient"]).first().fillna("")
    if is_numeric(values):
        return first
    known = values.map(categories(values)).replace("", None)
    return first.mask(known.groupby(scans["patient"]).nunique() > 1, _SEVERAL)


def by_subgroup(patients: pd.DataFrame, column: str, classes: Sequence[str]) -> dict[str, Any]:
    """Return the number of patients and the main metrics, for each subgroup of a column.

    A subgroup has few pairs within any one fold. So its AUC ranks all of its patients by their
    risks, whichever fold scored them.
    """
    pooled, subgroups = patients.drop(columns=["fold", "margin"], errors="ignore"), {}
    for group in divide(patients, subgroups_of(patients[column])):
        members = pooled[group.members]
        metrics = measure(Predictions(members, classes), HEADLINE_METRICS)
        if not group.by_class:
            metrics = dict.fromkeys(metrics, undefined(HIDDEN))
        subgroups[group.name] = {"patients": int(members["patient"].nunique()), **metrics}
    return subgroups
