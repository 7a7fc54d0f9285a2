"""The label of a scan or a patient whose slices have different labels."""

from collections.abc import Sequence

import numpy as np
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
    # NumPy counts the votes, as pandas' grouping would take a twentieth of a small run's time.
    (groups, names), (codes, labels) = pd.factorize(rows[by]), pd.factorize(rows["label"])
    is_vote = (groups >= 0) & (codes >= 0)
    pairs, pair_of_vote = np.unique((groups * len(labels) + codes)[is_vote], return_inverse=True)
    groups, codes = np.divmod(pairs, max(len(labels), 1))
    ranks = pd.Index(list(classes)).get_indexer(labels)[codes]
    keys = [-ranks]
    if not ordered and len(classes) != 2:
        slices = rows["slices"].to_numpy(float)[is_vote] if "slices" in rows else None
        keys = [ranks, -np.bincount(pair_of_vote, slices), -np.bincount(pair_of_vote)]
    best_first = np.lexsort(keys)  # The last key counts most.
    voted, first = np.unique(groups[best_first], return_index=True)
    winners = pd.Series(labels[codes[best_first[first]]], names[voted].rename(by), name="label")
    return winners if len(voted) == len(names) else winners.reindex(names.rename(by))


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
