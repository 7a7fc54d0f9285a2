"""The results for each value of a column."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from covnet.columns import MIN_PATIENTS
from covnet.evaluation.intervals import undefined
from covnet.evaluation.metrics import estimates
from covnet.evaluation.small_cells import divide

BY_SUBGROUP = ("auc", "accuracy", "sensitivity", "specificity")
_HIDDEN = f"it could reveal fewer than {MIN_PATIENTS} patients"


def patient_values(scans: pd.DataFrame, values: pd.Series) -> pd.Series:
    """Return each patient's value in a column: that of their first `scan` by name that has one."""
    order = scans["scan"].astype(str).sort_values(kind="stable").index
    return values.where(values != "")[order].groupby(scans["patient"]).first().fillna("")


def by_subgroup(patients: pd.DataFrame, column: str, classes: Sequence[str]) -> dict[str, Any]:
    """Return the number of patients and the main metrics, for each subgroup of a column.

    A metric and its interval tell how many patients each class has, so they are hidden with those.
    """
    found = {}
    for group in divide(patients, patients[column]):
        own, metrics = patients[group.members], dict.fromkeys(BY_SUBGROUP, undefined(_HIDDEN))
        if group.by_class:
            each = estimates(own, classes)
            metrics = {metric: each[metric].metric() for metric in BY_SUBGROUP}
        found[group.name] = {"patients": int(own["patient"].nunique()), **metrics}
    return found
