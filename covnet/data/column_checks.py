"""Whether a cohort's columns can serve as a model's inputs, or as subgroups."""

import math
from collections.abc import Sequence

import numpy as np
import pandas as pd

from covnet.columns import category, find_column, is_numeric, number
from covnet.data.cohort import Cohort
from covnet.errors import CovnetError

MAX_CATEGORIES = 20
_DISGUISE = 0.98  # balanced accuracy
_MIN_PATIENTS_PER_VALUE = 3


def check_numbers(cohort: Cohort, names: Sequence[str]) -> None:
    """Refuse an unknown column, and text in a column of numbers."""
    for name in names:
        heading = find_column(name, cohort.headings)
        values = [item.columns.get(heading, "") for item in cohort.items]
        if not is_numeric(values):
            continue
        for item, text in zip(cohort.items, values, strict=True):
            if number(text) is None:
                raise CovnetError(
                    f"{item.row or item.source.path}: the column {heading!r} holds numbers, and "
                    f"{text!r} is none. Write a number, or leave the cell empty."
                )


def check_subgroups(cohort: Cohort, names: Sequence[str]) -> None:
    """Refuse a column that does not divide the patients into a few groups."""
    check_numbers(cohort, names)
    for name in names:
        values = cohort.column(name).unique()
        if not is_numeric(values) and (count := len(set(map(category, values)))) > MAX_CATEGORIES:
            raise CovnetError(
                f"The column {name!r} has {count:,} different values. Subgroups need numbers, or "
                f"up to {MAX_CATEGORIES} categories."
            )


def check_inputs(cohort: Cohort, names: Sequence[str]) -> None:
    """Refuse a column that gives away the label of the training patients."""
    check_numbers(cohort, names)
    table = cohort.table.loc[cohort.rows("train")].drop_duplicates(["patient", "label"])
    for name in names:
        if _alone(cohort.column(name)[table.index], table["label"]) >= _DISGUISE:
            raise CovnetError(
                f"The column {name!r} gives the label away: by itself it gives the class of "
                "all or nearly all training patients. Take it out of the branch's `columns`."
            )


def _alone(values: pd.Series, labels: pd.Series) -> float:
    """Return the balanced accuracy of the simplest rule from a column to the labels."""
    from sklearn.metrics import balanced_accuracy_score
    from sklearn.tree import DecisionTreeClassifier

    if is_numeric(values):
        numbers = np.array([math.nan if (n := number(text)) is None else n for text in values])
        clues, leaves = numbers[:, None], labels.nunique()
    else:
        clues = pd.get_dummies(values.map(category)).to_numpy(float)
        leaves = max(clues.shape[1], 2)
    if len(labels) < _MIN_PATIENTS_PER_VALUE * leaves:
        return 0.0
    tree = DecisionTreeClassifier(max_leaf_nodes=leaves, class_weight="balanced", random_state=0)
    truth = labels.to_numpy(str)
    return float(balanced_accuracy_score(truth, tree.fit(clues, truth).predict(clues)))
