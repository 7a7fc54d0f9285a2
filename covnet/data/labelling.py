"""The label of a scan or a patient whose slices have different labels."""

from collections.abc import Sequence

import pandas as pd


def is_inferred(patients: pd.Series) -> pd.Series:
    """Say which ids name an inferred patient, who is a group of similar slices without an id."""
    return patients.astype(str).str.fullmatch(r"inferred-\d{4,}x*")


def common_labels(
    rows: pd.DataFrame, by: str, classes: Sequence[str], *, ordered: bool
) -> pd.Series:
    """Return one label for each value of a column, in the order in which the values appear.

    With two classes, one positive row decides. Ordered classes give the highest. Otherwise it is
    the most frequent label; a tie goes to the one with more `slices`, and then to the first class.

    >>> rows = pd.DataFrame({"scan": ["x"] * 3, "label": ["a", "a", "c"]})
    >>> [common_labels(rows, "scan", "abc", ordered=o)["x"] for o in (False, True)]
    ['a', 'c']
    """
    votes = rows[[by, "label"]].assign(rows=1, slices=rows.get("slices", 1))
    votes = votes.groupby([by, "label"], as_index=False).sum()
    votes["rank"] = pd.Index(list(classes)).get_indexer(pd.Index(votes["label"]))
    if ordered or len(classes) == 2:
        votes = votes.sort_values("rank", ascending=False)
    else:
        votes = votes.sort_values(["rows", "slices", "rank"], ascending=[False, False, True])
    return votes.drop_duplicates(by).set_index(by)["label"].reindex(rows[by].unique())


def labelled_scans(slices: pd.DataFrame, classes: Sequence[str], *, ordered: bool) -> pd.DataFrame:
    """Return the first row of each scan, with the scan's label and its number of `slices`."""
    labels = common_labels(slices[["scan", "label"]], "scan", classes, ordered=ordered)
    scans = slices.drop_duplicates("scan")
    return scans.assign(
        label=scans["scan"].map(labels), slices=scans["scan"].map(slices["scan"].value_counts())
    )


def patient_labels(slices: pd.DataFrame, classes: Sequence[str], *, ordered: bool) -> pd.Series:
    """Return each patient's label, from the labels of their scans."""
    scans = labelled_scans(slices, classes, ordered=ordered)
    return common_labels(scans, "patient", classes, ordered=ordered)


def class_sizes(slices: pd.DataFrame, classes: Sequence[str], *, ordered: bool) -> pd.DataFrame:
    """Return the patients, scans and slices of each class, each counted under its own label.

    Inferred groups can mix the classes, so data that has any gets no column of patients.
    """
    labels = {
        "patients": patient_labels(slices, classes, ordered=ordered),
        "scans": labelled_scans(slices, classes, ordered=ordered)["label"],
        "slices": slices["label"],
    }
    if is_inferred(slices["patient"]).any():
        del labels["patients"]
    counts = pd.DataFrame(
        {unit: unit_labels.value_counts() for unit, unit_labels in labels.items()}
    )
    return counts.reindex(list(classes)).fillna(0).astype(int)
