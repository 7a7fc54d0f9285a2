"""Dividing a cohort into training, validation and test sets."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import numpy as np
import pandas as pd

from covnet.columns import find_column
from covnet.data.cohort import Cohort
from covnet.data.items import Item, check_unambiguous, subfolders
from covnet.errors import CovnetError
from covnet.imaging import natural_key
from covnet.imaging.identifiers import identifier
from covnet.storage import coverage

PARTS = ("train", "val", "test")
PART_NAMES = {
    **{part: part for part in PARTS},
    **{"training": "train", "valid": "val", "validation": "val", "testing": "test"},
}
HELD_OUT = coverage.HELD_OUT
VALIDATION_SHARE = 0.15


@dataclass(frozen=True)
class PublishedSplit:
    """A paper's split by slice, used under `--data.protocol=published`.

    Args:
        test: The test set: a number of slices, or a share below 1.
        val: The share of the other slices that form the validation set.
        balanced: Give every class the same number of test slices.
    """

    test: int | float = 0.2
    val: float = VALIDATION_SHARE
    balanced: bool = False

    def __post_init__(self) -> None:
        if self.test <= 0 or not 0 < self.val < 1:
            raise CovnetError("data.published needs test above 0, and val between 0 and 1.")


@dataclass(frozen=True)
class Splitter:
    """Draws a cohort's split. Its attributes are the `data` settings of the same names."""

    protocol: Literal["patient", "published"] = "patient"
    fold: int | None = None
    folds: int = 5
    group: str | None = None
    seed: int = 0
    published: PublishedSplit = field(default_factory=PublishedSplit)

    def __post_init__(self) -> None:
        fold = self.fold or 0
        if self.folds < 2 or fold < 0 or (fold >= self.folds and self.group is None):
            raise CovnetError(
                f"data.fold is {self.fold} and data.folds is {self.folds}. There must be at least "
                "two folds, and they count from 0."
            )
        if self.seed < 0:
            raise CovnetError("data.seed must be 0 or more.")
        if self.group is not None and self.protocol != "patient":
            raise CovnetError("data.group keeps patients whole, so it needs data.protocol=patient.")

    def parts(self, cohort: Cohort) -> pd.Series:
        """Return each row's part, whether or not the split is fit to train on.

        The data's own test set is never trained on. Folds are drawn from the other patients.
        """
        table, by_patient = cohort.table, self.protocol == "patient"
        given_test = _own_test_set(table)
        if self.group is not None:
            return self._by_group(cohort, given_test)
        if given_test.any() and self.fold is None:
            parts = table["part"].fillna("train")
            if not (parts == "train").any():
                parts = parts.replace("val", "train")
            if (parts == "val").any():
                return parts
            return add_validation(table, parts, self.seed, by_patient=by_patient)
        available = table[without_own_test_set(table) if by_patient else ~given_test]
        if by_patient:
            parts = fold_by_patient(available, self.fold or 0, self.folds, self.seed)
        else:
            parts = split_by_slice(available, self.published, self.fold, self.folds, self.seed)
        return parts.reindex(table.index, fill_value=HELD_OUT)

    def tested_group(self, cohort: Cohort) -> str | None:
        """Return the value of the group column that this fold tests on."""
        if self.group is None:
            return None
        values = group_values(self.group, used_items(cohort))
        if (self.fold or 0) >= len(values):
            raise CovnetError(
                f"data.fold is {self.fold}, and the column {self.group!r} has {len(values)} "
                "values. Folds count from 0."
            )
        return values[self.fold or 0]

    def _by_group(self, cohort: Cohort, given_test: pd.Series) -> pd.Series:
        table, value = cohort.table, identifier(str(self.tested_group(cohort)))
        tested = cohort.column(str(self.group)).map(identifier) == value
        # A patient who was scanned in two places must not be trained on in the other.
        held_out = table["patient"].isin(table["patient"][tested | given_test])
        parts = pd.Series(np.select([tested, held_out], ["test", HELD_OUT], "train"), table.index)
        return add_validation(table, parts, self.seed)

    def check(self, cohort: Cohort) -> None:
        """Refuse a split that shares patients against its protocol, or lacks a class."""
        table = cohort.table
        check_parts(table, by_patient=self.protocol == "patient")
        present = set(zip(table["part"], table["label"], strict=True))
        for label in table["label"].unique():
            for part in PARTS if self.group is None else ("train", "val"):
                if (part, label) not in present:
                    cause = self._why_missing(cohort, label)
                    raise CovnetError(f"The {part} set has no slice of {label!r}{cause}")

    def _why_missing(self, cohort: Cohort, label: str) -> str:
        """Explain why a set lacks a class, by naming the setting or the data that decided it."""
        table = cohort.table
        given_test = {item.part == "test" for item in used_items(cohort)} == {True, False}
        is_drawn = self.fold is not None or self.group is not None
        if given_test and (
            not is_drawn or set(table["part"][table["label"] == label]) == {HELD_OUT}
        ):
            return (
                " under the data's own split, which the table's `part` column or the folders "
                "train/, val/ and test/ give. Put patients of every class into each part, or "
                "remove the column or those folders to have a split drawn."
            )
        counts = _counts_as_text(
            table[table["part"] != HELD_OUT].groupby("label")["patient"].nunique()
        )
        if self.group is not None:
            return (
                f" when the {self.group} {self.tested_group(cohort)!r} is tested ({counts}). "
                "Every class needs two patients outside each group. Add patients, or do without "
                "--data.group."
            )
        return (
            f": there are too few patients to split ({counts}). Add patients, lower --data.folds "
            "or try another --data.seed."
        )


def _own_test_set(table: pd.DataFrame) -> "pd.Series[bool]":
    """Say which rows are in the data's own test set. If all are, folds are drawn from them."""
    given = table["part"] == "test"
    return ~given if given.all() else given


def without_own_test_set(table: pd.DataFrame) -> "pd.Series[bool]":
    """Say which rows are of patients who have no slice in the data's own test set."""
    return ~table["patient"].isin(table["patient"][_own_test_set(table)])


def used_items(cohort: Cohort) -> list[Item]:
    """Return the items of which a cohort has any slice."""
    return [cohort.items[number] for number in cohort.table["item"].unique()]


def group_values(column: str, items: Sequence[Item]) -> list[str]:
    """Return the different values of a column, each as it was first typed, in natural order."""
    heading = find_column(column, [heading for item in items for heading in item.columns])
    check_unambiguous(items, heading)
    values: dict[str, str] = {}
    for item in items:
        if not (value := item.columns.get(heading)):
            raise CovnetError(
                f"{item.row or item.source.path}: the {heading} is empty. Fill it in."
            )
        values.setdefault(identifier(value), value)
    if len(values) < 2:
        raise CovnetError(f"The column {heading!r} has one value, so no group can be left out.")
    return sorted(values.values(), key=natural_key)


def part_folders(root: Path) -> dict[Path, str | None]:
    """Return the root's folders with their parts if all are named after parts, or else nothing."""
    parts = {folder: PART_NAMES.get(folder.name.lower()) for folder in subfolders(root)}
    return parts if all(parts.values()) else {}


def fold_by_patient(table: pd.DataFrame, fold: int, folds: int, seed: int) -> pd.Series:
    """Test on one of several stratified folds of whole patients."""
    from sklearn.model_selection import StratifiedGroupKFold

    _require_enough(table.groupby("label")["patient"].nunique(), folds, "patients")
    splitter = StratifiedGroupKFold(folds, shuffle=True, random_state=seed)
    _, test = list(splitter.split(table, table["label"], table["patient"]))[fold]
    return add_validation(table, _parts(table, test), seed)


def split_by_slice(
    table: pd.DataFrame, split: PublishedSplit, fold: int | None, folds: int, seed: int
) -> pd.Series:
    """Split as the papers do, with no regard for patients: one fold, or else a random draw."""
    from sklearn.model_selection import StratifiedKFold

    labels = table["label"]
    counts = labels.value_counts().sort_index()
    if fold is not None:
        _require_enough(counts, folds, "slices")
        splitter = StratifiedKFold(folds, shuffle=True, random_state=seed)
        parts = _parts(table, list(splitter.split(table, labels))[fold][1])
    else:
        size = split.test if split.test >= 1 else split.test * len(labels)
        shares = counts * 0 + 1 / len(counts) if split.balanced else counts / len(labels)
        wanted = (shares * size).round().clip(lower=1).astype(int)
        if (wanted > counts - 2).any():
            raise CovnetError(
                f"The published split tests on {wanted.sum()} slices, too many for this data "
                f"({_counts_as_text(counts)}). Set --data.published.test to a share, such as 0.2."
            )
        parts = _parts(table, table.index.get_indexer(_draw(labels, wanted, seed)))
    return add_validation(table, parts, seed, share=split.val, by_patient=False)


def add_validation(
    table: pd.DataFrame,
    parts: pd.Series,
    seed: int,
    *,
    share: float = VALIDATION_SHARE,
    by_patient: bool = True,
) -> pd.Series:
    """Move a share of each class's training patients, or slices, to validation."""
    training = table[parts == "train"]
    units = training["patient"] if by_patient else training.index.to_series()
    labels = _one_label_each(training["label"], units)
    wanted = (labels.value_counts() * share).round().clip(lower=1).astype(int)
    chosen = units.loc[_draw(labels, wanted, seed)]
    parts = parts.copy()
    parts.loc[units.index[units.isin(chosen)]] = "val"
    return parts


def _one_label_each(labels: pd.Series, units: pd.Series) -> pd.Series:
    """Return the label of one row of each unit, such as a patient.

    A patient with several labels is counted in the rarest class, so that it has enough patients.
    """
    rarity = units.groupby(labels).transform("nunique")
    return labels.loc[rarity.groupby(units).idxmin()]


def deal_patients(table: pd.DataFrame, folds: int, seed: int) -> np.ndarray:
    """Return each row's fold, after dealing out the patients of one class after another.

    Unlike `fold_by_patient`, it does not even out the slices, so that a few patients of a class
    always reach as many folds.
    """
    labels = _one_label_each(table["label"], table["patient"])
    order = labels.sample(frac=1, random_state=seed).sort_values(kind="stable").index
    dealt = pd.Series(np.arange(len(order)) % folds, table["patient"][order])
    return table["patient"].map(dealt).to_numpy()


def check_parts(table: pd.DataFrame, *, by_patient: bool) -> None:
    """Refuse a split that shares patients against its protocol."""
    table = table[table["part"] != HELD_OUT]
    shared = table.groupby("patient")["part"].nunique().loc[lambda parts: parts > 1]
    if by_patient and len(shared):
        rows = table[table["patient"] == shared.index[0]].drop_duplicates("part")
        example = " and ".join(f"{row.path} ({row.part})" for row in rows.itertuples())
        raise CovnetError(
            f"The data's own split has {len(shared)} patient(s) in more than one set, such as the "
            f"one in {example}. Put all of a patient's scans into one set, or pass "
            "--data.protocol=published to keep the split and have its results marked."
        )


def part_sizes(table: pd.DataFrame) -> dict[str, list[int]]:
    """Return each part's number of slices and of patients."""
    patients = {part: table["patient"][table["part"] == part] for part in PARTS}
    return {part: [len(ids), ids.nunique()] for part, ids in patients.items()}


def _parts(table: pd.DataFrame, test: np.ndarray) -> pd.Series:
    return pd.Series(np.where(table.index.isin(table.index[test]), "test", "train"), table.index)


def _draw(labels: pd.Series, wanted: pd.Series, seed: int) -> pd.Index:
    shuffled = labels.sample(frac=1, random_state=seed)
    return shuffled.index[shuffled.groupby(shuffled).cumcount() < shuffled.map(wanted)]


def _counts_as_text(counts: pd.Series) -> str:
    return ", ".join(f"{label}: {count}" for label, count in counts.items())


def _require_enough(counts: pd.Series, folds: int, unit: str) -> None:
    if counts.min() < max(folds, 3):
        raise CovnetError(
            f"Too few {unit} to split ({_counts_as_text(counts)}): {folds} folds need at least "
            f"{max(folds, 3)} in every class. Add {unit} or lower --data.folds. If patients were "
            "told apart wrongly, give their ids in a table with --data.labels."
        )
