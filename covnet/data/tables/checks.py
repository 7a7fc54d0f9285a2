"""Whether a cohort's columns can serve as a model's inputs, or as subgroups."""

import math
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pandas as pd

from covnet.columns import MIN_PATIENTS, categories, content, find_column, is_numeric, number
from covnet.data.cohort import Cohort
from covnet.data.exclusions import Exclusion, Reason
from covnet.data.items import Item, check_unambiguous, report
from covnet.errors import CovnetError, listing
from covnet.models.clinical import Clinical, unknown_values, value_cautions

MAX_CATEGORIES = 20
# A column that reaches this balanced accuracy by itself is taken to be the label in another form.
_LABEL_LEAK_ACCURACY = 0.98
_MIN_PATIENTS_PER_VALUE = 3
# The IBSI's features are measured in the scan, so they can separate the classes without a leak.
_RADIOMICS = re.compile(r"(stat|ih|cm)_")


def _heading(cohort: Cohort, name: str) -> str:
    """Return a column's heading. Refuse a column that merged tables have under two headings."""
    heading = find_column(name, cohort.headings)
    lacking = (tuple(item.columns) for item in cohort.items if heading not in item.columns)
    for headings in dict.fromkeys(lacking):
        other = None
        with suppress(CovnetError):  # a table without the column has missing values
            other = find_column(name, headings)
        if other:
            raise CovnetError(
                f"The column {name!r} is {heading!r} in one table and {other!r} in another. Give "
                "them one heading if they are the same, and otherwise rename the second."
            )
    return heading


def _check_numbers(cohort: Cohort, names: Sequence[str]) -> None:
    """Refuse an unknown column, and text in a column of numbers."""
    for name in names:
        heading = _heading(cohort, name)
        check_unambiguous(cohort.items, heading)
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
    _check_numbers(cohort, names)
    for name in names:
        values = cohort.column(name).unique()
        count = len(set(categories(values).values()))
        if not is_numeric(values) and count > MAX_CATEGORIES:
            raise CovnetError(
                f"The column {name!r} has {count:,} different values. Subgroups need numbers, or "
                f"up to {MAX_CATEGORIES} categories."
            )


def check_inputs(cohort: Cohort, names: Sequence[str]) -> None:
    """Refuse a column that gives away the label of the training patients."""
    _check_numbers(cohort, names)
    headings = [find_column(name, cohort.headings) for name in names]
    advice = "It has no value in any input column, so it gets the usual ones of the training set."
    empty = (
        item
        for item in (cohort.items if names else ())
        if all(content(item.columns.get(heading, "")) == "" for heading in headings)
    )
    report("Check", [(item.source.path, advice) for item in empty])
    table = cohort.table.loc[cohort.rows("train")].drop_duplicates(["patient", "label"])
    leaks = [
        name
        for name in names
        if not _RADIOMICS.match(name)
        and _accuracy_alone(cohort.column(name)[table.index], table["label"])
        >= _LABEL_LEAK_ACCURACY
    ]
    if leaks:
        raise CovnetError(
            "Each of these columns gives the label away: by itself it gives the class of all or "
            f"nearly all training patients. Take it out of the branch's `columns`.{listing(leaks)}"
        )


def refused_values(items: Sequence[Item], encoders: Sequence[Clinical]) -> dict[int, str]:
    """Return the indices of the scans whose values a model does not know, with the reasons."""
    if not (encoders and (described := [item for item in items if item.columns])):
        return {}
    headings = dict.fromkeys(heading for item in described for heading in item.columns)
    for name in dict.fromkeys(name for encoder in encoders for name in encoder.columns):
        check_unambiguous(items, find_column(name, headings))
    columns = {
        heading: np.array([item.columns.get(heading, "") for item in items], object)
        for heading in headings
    }
    return unknown_values(encoders, columns)


def without_unknown_values(cohort: Cohort, encoders: Sequence[Clinical]) -> Cohort:
    """Leave out a few scans with values that a model does not know, and refuse many of them.

    A value that many patients have is another way to write the column. Results without those
    patients would describe another population.
    """
    for name in dict.fromkeys(name for encoder in encoders for name in encoder.columns):
        _heading(cohort, name)
    table = cohort.table
    reasons = table["item"].map(refused_values(cohort.items, encoders))
    if (kept := reasons.isna()).all():
        return cohort
    patients = table["patient"].groupby(reasons).nunique().sort_values(ascending=False)
    if patients.max() >= MIN_PATIENTS or 2 * patients.sum() >= table["patient"].nunique():
        lines = (f"{count:,} patient(s): {reason}" for reason, count in patients[:5].items())
        raise CovnetError(f"The model cannot answer for this table.{listing(lines)}")
    message = "It has a value that the model does not know."
    left_out, excluded = [], []
    for _, rows in table[~kept].groupby("item"):
        first = rows.iloc[0]
        item = cohort.items[first["item"]]
        left_out.append((item.source.path, f"{message} {reasons[rows.index[0]]}"))
        # Of slices with different labels, the last class is the positive one or the highest grade.
        label = max(rows["label"], key=cohort.classes.index)
        place = first["path"], first["scan"], first["patient"]
        excluded.append(
            Exclusion(*place, label, item.part, Reason.UNKNOWN_VALUE, message, item.columns)
        )
    report("Left out", left_out)
    return replace(cohort.select(kept), excluded=(*cohort.excluded, *excluded))


def note_doubtful_values(cohort: Cohort, encoders: Sequence[Clinical]) -> None:
    """Name the scans whose inputs are missing, or may have another unit than in training."""
    described = (item for item in cohort.items if item.columns)
    cautions = [
        (item.source.path, caution)
        for item in described
        for caution in value_cautions(
            encoders, dict.fromkeys(cohort.headings, "") | {**item.columns}
        )
    ]
    report("Check", cautions)


def _accuracy_alone(values: pd.Series, labels: pd.Series) -> float:
    """Return the balanced accuracy of the simplest rule from a column to the labels."""
    from sklearn.metrics import balanced_accuracy_score
    from sklearn.tree import DecisionTreeClassifier

    if is_numeric(values):
        numbers = np.array(
            [math.nan if (value := number(text)) is None else value for text in values]
        )
        inputs, leaves = numbers[:, None], labels.nunique()
    else:
        inputs = pd.get_dummies(values.map(categories(values))).to_numpy(float)
        leaves = max(inputs.shape[1], 2)
    if len(labels) < _MIN_PATIENTS_PER_VALUE * leaves:
        return 0.0
    tree = DecisionTreeClassifier(max_leaf_nodes=leaves, class_weight="balanced", random_state=0)
    truth = labels.to_numpy(str)
    return float(balanced_accuracy_score(truth, tree.fit(inputs, truth).predict(inputs)))
