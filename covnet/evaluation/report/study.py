"""Who was studied: the cohort's characteristics by class."""

import math
from collections.abc import Collection

import numpy as np
import pandas as pd

from covnet.columns import MIN_PATIENTS, heading_key, is_numeric, words_of
from covnet.data.cohort import Cohort
from covnet.data.labelling import labelled_scans, patient_labels
from covnet.evaluation.grouping import MISSING, categories_of, numbers_of, subgroups_of
from covnet.evaluation.small_cells import OTHERS, UNNAMED, Group, divide
from covnet.evaluation.subgroups import patient_values

Rows = list[list[str]]
"""A table of text, with its header first."""

_EXPECTED = ("age", "sex")  # every study is expected to report these
_MAX_CATEGORIES = 10
_PERSONAL = {"id", "mrn", "name", "number", "no", "nr", "date", "dob", "birth", "phone", "zip"}


def characteristics(
    cohort: Cohort,
    named: Collection[str],
    *,
    ordered: bool,
    without: Collection[str] = (),
    group: str | None = None,
) -> Rows:
    """Return the number of patients by class, and a summary of each column that may have one.

    Args:
        cohort: The cohort. Inferred groups are not people, so its scans are counted in their place.
        named: The headings that the user chose. Other columns than these, age and sex appear only
            if nothing of them has to be hidden, since even a heading can be sensitive.
        ordered: Whether the classes are grades.
        without: The headings to leave out unless they are named, such as a table of features.
        group: The heading whose values are left out in turn. The results have a table of those
            values, so it appears here only if nothing of it has to be hidden.
    """
    table = cohort.table
    scans = labelled_scans(table, cohort.classes, ordered=ordered)
    columns = cohort.columns.loc[scans.index]
    if cohort.patients == "inferred":
        title, units = "Scans", scans
    else:
        labels = patient_labels(table, cohort.classes, ordered=ordered)
        title, units = "Patients", labels.rename_axis("patient").reset_index(name="label")
    classes = [units["label"] == name for name in cohort.classes]
    rows = [
        ["", "all", *cohort.classes],
        [title, f"{len(units):,}", *(f"{members.sum():,}" for members in classes)],
    ]
    for heading in map(str, columns):
        values = columns[heading]
        if cohort.patients == "given":
            values = units["patient"].map(patient_values(scans, values))
        chosen = heading != group and (heading in named or heading_key(heading) in _EXPECTED)
        if not chosen and (heading in without or _identifies(heading, values)):
            continue
        groups = divide(units, categories_of(values) if heading == group else subgroups_of(values))
        # The mean and SD of a few different values can be solved for the count of each.
        numbers = numbers_of(values)
        if heading != group and is_numeric(values) and numbers.nunique() > _MAX_CATEGORIES:
            summary = _of_numbers(heading, numbers, units["patient"], groups, classes)
        elif chosen or 1 < len(groups) <= _MAX_CATEGORIES:
            summary = [_counts(heading, subgroup, classes) for subgroup in groups]
        else:
            continue
        if chosen or not any(UNNAMED in row or row[0].endswith(OTHERS) for row in summary):
            rows += summary
    return rows


def _identifies(heading: str, values: pd.Series) -> bool:
    """Say whether a column holds ids or the like, under any heading."""
    return bool(words_of(heading) & _PERSONAL) or bool(numbers_of(values).abs().max() >= 1e5)


def _counts(heading: str, group: Group, classes: list[pd.Series]) -> list[str]:
    def share(members: pd.Series) -> str:
        return f"{members.sum():,} ({members.mean():.0%})" if len(members) else "0"

    by_class = (share(group.members[rows]) if group.by_class else UNNAMED for rows in classes)
    return [f"{heading}: {group.name}", share(group.members), *by_class]


def _three_digits(number: float) -> str:
    """Round a number to three significant digits, and write it without an exponent.

    >>> _three_digits(1023.4), _three_digits(0.012345)
    ('1020', '0.0123')
    """
    return np.format_float_positional(number, precision=3, fractional=False, trim="-")


def _of_numbers(
    heading: str,
    numbers: pd.Series,
    patients: pd.Series,
    groups: list[Group],
    classes: list[pd.Series],
) -> Rows:
    missing = [group for group in groups if group.name == MISSING]
    sizes_are_hidden = numbers.isna().any() and not any(group.by_class for group in missing)

    def mean(values: pd.Series) -> str:
        # Where nearly all have one or two values, the mean and SD give away the others'.
        unusual = values[~values.isin(values.value_counts().index[:2])].dropna()
        if patients[unusual.index].nunique() < MIN_PATIENTS:
            return UNNAMED
        if not sizes_are_hidden:
            return f"{_three_digits(values.mean())} ({_three_digits(values.std())})"
        # The last digits of a mean of whole numbers tell how many there were.
        digits = max(1 - math.floor(math.log10(values.std())), 0)
        return f"{values.mean():.{digits}f} ({values.std():.{digits}f})"

    overall, by_class = (
        mean(numbers),
        [mean(numbers[rows]) if rows.any() else "" for rows in classes],
    )
    if UNNAMED in by_class:  # a hidden mean would follow from the other means
        by_class = [UNNAMED] * len(classes)
    elif sizes_are_hidden:  # the overall mean would tell how many values each class has
        overall = UNNAMED
    counts = (_counts(heading, group, classes) for group in missing)
    return [[f"{heading}, mean (SD)", overall, *by_class], *counts]
