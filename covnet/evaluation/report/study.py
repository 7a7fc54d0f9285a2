"""Who was studied, in aggregate: the cohort's characteristics and the flow of scans."""

from collections import Counter

import pandas as pd

from covnet.columns import category, is_numeric, number, words_of
from covnet.data.cohort import Cohort
from covnet.data.splits import HELD_OUT

Rows = list[list[str]]
"""A table of text, with its header first."""

_MIN_PATIENTS = 5  # A rarer value could point to a person.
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


def characteristics(cohort: Cohort) -> Rows:
    """Return the number of patients by class, and a summary of each column that has one."""
    table = cohort.table.assign(rank=cohort.labels.numpy())
    first = table.sort_values("rank", ascending=False, kind="stable").drop_duplicates("patient")
    groups = {"all": first.index, **{n: first.index[first["label"] == n] for n in cohort.classes}}
    rows = [["", *groups], ["Patients", *(f"{len(own):,}" for own in groups.values())]]
    for heading, values in cohort.columns.loc[first.index].items():
        if words_of(str(heading)) & _PERSONAL or values.equals(first["label"]):
            continue
        known = values.map(category)
        if is_numeric(values):
            numbers = values.map(number).astype(float)
            if numbers.abs().max() >= 1e5:  # an id under another heading
                continue
            rows.append(
                [f"{heading}, mean (SD)", *(_mean(numbers[own]) for own in groups.values())]
            )
        elif 0 < known[known != ""].nunique() <= _MAX_CATEGORIES:
            sizes = known[known != ""].value_counts()
            for value in sorted(sizes.index[sizes >= _MIN_PATIENTS]):
                counts = (_share(known[own] == value) for own in groups.values())
                rows.append([f"{heading}: {values[known == value].iloc[0]}", *counts])
        else:
            continue
        if (known == "").any():
            rows.append(
                [f"{heading}: missing", *(_share(known[own] == "") for own in groups.values())]
            )
    return rows


def _mean(numbers: pd.Series) -> str:
    return (
        f"{numbers.mean():.3g} ({numbers.std():.3g})"
        if numbers.count() >= _MIN_PATIENTS
        else "too few"
    )


def _share(members: pd.Series) -> str:
    return f"{members.sum():,} ({members.mean():.0%})" if len(members) else "0"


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

    listed = table["item"].nunique() + reasons.total()
    return [
        ["step", "images, volumes or series", "slices", "patients"],
        ["Listed", f"{listed:,}", "", ""],
        *([f"Excluded. {reason}", f"{count:,}", "", ""] for reason, count in reasons.items()),
        counted("Included", table),
        *(
            counted(name, own)
            for part, name in _SETS.items()
            if len(own := table[table["part"] == part])
        ),
    ]
