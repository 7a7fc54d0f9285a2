"""The results for each value of a column."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from covnet.columns import categories, is_numeric
from covnet.evaluation.classification import measure
from covnet.evaluation.grouping import SEVERAL, numbers_of, subgroups_of
from covnet.evaluation.intervals import undefined
from covnet.evaluation.metrics import HEADLINE_METRICS
from covnet.evaluation.predictions import Predictions
from covnet.evaluation.small_cells import HIDDEN, divide

# A column with no more different numbers than this holds codes, such as visits or stages.
_MAX_CODES = 10


def patient_values(scans: pd.DataFrame, values: pd.Series) -> pd.Series:
    """Return each patient's value in a column.

    Of measurements, such as ages, it is that of their first `scan` by name that has one. A patient
    whose scans are in different categories, such as two hospitals or visits, belongs to neither.
    """
    order = scans["scan"].astype(str).sort_values(kind="stable").index
    first = values.where(values != "")[order].groupby(scans["patient"]).first().fillna("")
    if not is_numeric(values):
        known = values.map(categories(values)).replace("", None)
    elif (known := numbers_of(values)).nunique() > _MAX_CODES:
        return first
    return first.mask(known.groupby(scans["patient"]).nunique() > 1, SEVERAL)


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
