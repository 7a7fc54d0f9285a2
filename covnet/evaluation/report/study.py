"""Who was studied, in aggregate: the cohort's characteristics and the flow of scans."""

import math
from collections import Counter
from collections.abc import Collection

import pandas as pd

from covnet.columns import MIN_PATIENTS, heading_key, is_numeric, words_of
from covnet.data.cohort import Cohort
from covnet.data.labelling import labelled_scans, patient_labels
from covnet.data.splits import HELD_OUT
from covnet.evaluation.grouping import MISSING, numbers_of
from covnet.evaluation.small_cells import OTHERS, Group, divide
from covnet.evaluation.subgroups import patient_values

Rows = list[list[str]]
"""A table of text, with its header first."""

_HIDDEN = "not shown"
_EXPECTED = ("age", "sex")  # of every study
_MAX_CATEGORIES = 10
_PERSONAL = {"id", "mrn", "name", "number", "no", "nr", "date", "dob", "birth", "phone", "zip"}
_NO_SCANS = (
    "It is not a scan",
    "It is a DICOM report",
    "It repeats",
    "It leads to",
    "It holds the",
)
_SETS = {"train": "Training", "val": "Validation", "test": "Test", HELD_OUT: "Held out"}


def characteristics(
    cohort: Cohort, named: Collection[str], *, ordered: bool, without: Collection[str] = ()
) -> Rows:
    """Return the number of patients by class, and a summary of each column that may have one.

    Args:
        cohort: The cohort. Inferred groups are not people, so its scans are counted in their place.
        named: The headings that the user chose. Other columns than these, age and sex appear only
            if nothing of them has to be hidden, since even a heading can be sensitive.
        ordered: Whether the classes are grades.
        without: The headings to leave out unless they are named, such as a table of features.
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
        [title, f"{len(units):,}", *(f"{own.sum():,}" for own in classes)],
    ]
    for heading in map(str, columns):
        values = columns[heading]
        if cohort.patients == "given":
            values = units["patient"].map(patient_values(scans, values))
        chosen = heading in named or heading_key(heading) in _EXPECTED
        if not chosen and (heading in without or _identifies(heading, values)):
            continue
        groups = divide(units, values)
        # The mean and SD of a few different values can be solved for the count of each.
        if is_numeric(values) and (numbers := numbers_of(values)).nunique() > _MAX_CATEGORIES:
            summary = _of_numbers(heading, numbers, units["patient"], groups, classes)
        elif chosen or 1 < len(groups) <= _MAX_CATEGORIES:
            summary = [_counts(heading, group, classes) for group in groups]
        else:
            continue
        if chosen or not any(_HIDDEN in row or row[0].endswith(OTHERS) for row in summary):
            rows += summary
    return rows


def _identifies(heading: str, values: pd.Series) -> bool:
    """Say whether a column holds ids or the like, under any heading."""
    return bool(words_of(heading) & _PERSONAL) or bool(numbers_of(values).abs().max() >= 1e5)


def _counts(heading: str, group: Group, classes: list[pd.Series]) -> list[str]:
    def share(members: pd.Series) -> str:
        return f"{members.sum():,} ({members.mean():.0%})" if len(members) else "0"

    by_class = (share(group.members[own]) if group.by_class else _HIDDEN for own in classes)
    return [f"{heading}: {group.name}", share(group.members), *by_class]


def _of_numbers(
    heading: str,
    numbers: pd.Series,
    patients: pd.Series,
    groups: list[Group],
    classes: list[pd.Series],
) -> Rows:
    missing = [group for group in groups if group.name == MISSING]
    sizes_are_hidden = numbers.isna().any() and not any(group.by_class for group in missing)

    def mean(own: pd.Series) -> str:
        # Where nearly all have one or two values, the mean and SD give away the others'.
        unusual = own[~own.isin(own.value_counts().index[:2])].dropna()
        if patients[unusual.index].nunique() < MIN_PATIENTS:
            return _HIDDEN
        if not sizes_are_hidden:
            return f"{own.mean():.3g} ({own.std():.3g})"
        # The last digits of a mean of whole numbers tell how many there were.
        digits = max(1 - math.floor(math.log10(own.std())), 0)
        return f"{own.mean():.{digits}f} ({own.std():.{digits}f})"

    overall, by_class = mean(numbers), [mean(numbers[own]) if own.any() else "" for own in classes]
    if _HIDDEN in by_class:  # it would follow from the overall mean and the other classes'
        by_class = [_HIDDEN] * len(classes)
    elif sizes_are_hidden:  # it weighs the classes' means by how many values each has
        overall = _HIDDEN
    counts = (_counts(heading, group, classes) for group in missing)
    return [[f"{heading}, mean (SD)", overall, *by_class], *counts]


def flow(cohort: Cohort) -> Rows:
    """Return how many files and series were listed, left out for each reason, and used."""
    table = cohort.table
    reasons = Counter(
        reason.partition(". ")[0].removesuffix(".")
        for _, reason in cohort.left_out
        if not reason.startswith(_NO_SCANS)
    )

    def counted(step: str, own: pd.DataFrame) -> list[str]:
        return [
            step,
            *(f"{n:,}" for n in (own["item"].nunique(), len(own), own["patient"].nunique())),
        ]

    people = "inferred groups" if cohort.patients == "inferred" else "patients"
    listed = table["item"].nunique() + reasons.total()
    return [
        ["step", "images, volumes or series", "slices", people],
        ["Listed", f"{listed:,}", "", ""],
        *([f"Excluded. {reason}", f"{count:,}", "", ""] for reason, count in reasons.items()),
        counted("Included", table),
        *(
            counted(name, own)
            for part, name in _SETS.items()
            if len(own := table[table["part"] == part])
        ),
    ]
