"""Dividing a manifest into training, validation and test parts."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.model_selection import StratifiedGroupKFold, StratifiedKFold

from covnet.data.items import subfolders
from covnet.errors import CovnetError

PARTS = ("train", "val", "test")
PART_NAMES = {
    **{part: part for part in PARTS},
    **{"training": "train", "valid": "val", "validation": "val", "testing": "test"},
}
VALIDATION_SHARE = 0.15


@dataclass(frozen=True)
class PublishedSplit:
    """A paper's split by slice, used under `--data.protocol=published`.

    Args:
        test: The test part: a number of slices, or a share below 1.
        val: The share of the other slices that validates.
        balanced: Give every class the same number of test slices.
    """

    test: int | float = 0.2
    val: float = VALIDATION_SHARE
    balanced: bool = False

    def __post_init__(self) -> None:
        if self.test <= 0 or not 0 < self.val < 1:
            raise CovnetError("data.published needs test above 0, and val between 0 and 1.")


def part_folders(root: Path) -> dict[Path, str | None]:
    """Return the root's folders with their parts if all are named after parts, or else nothing."""
    parts = {folder: PART_NAMES.get(folder.name.lower()) for folder in subfolders(root)}
    return parts if all(parts.values()) else {}


def fold_by_patient(manifest: pd.DataFrame, fold: int, folds: int, seed: int) -> pd.Series:
    """Test on one of several stratified folds of whole patients."""
    _require(manifest.groupby("label")["patient"].nunique(), folds, "patients")
    splitter = StratifiedGroupKFold(folds, shuffle=True, random_state=seed)
    _, test = list(splitter.split(manifest, manifest["label"], manifest["patient"]))[fold]
    return add_validation(manifest, _parts(manifest, test), seed)


def split_by_slice(
    manifest: pd.DataFrame, split: PublishedSplit, fold: int | None, folds: int, seed: int
) -> pd.Series:
    """Split as the papers do, with no regard for patients: one fold, or else a random draw."""
    labels = manifest["label"]
    counts = labels.value_counts().sort_index()
    if fold is not None:
        _require(counts, folds, "slices")
        splitter = StratifiedKFold(folds, shuffle=True, random_state=seed)
        parts = _parts(manifest, list(splitter.split(manifest, labels))[fold][1])
    else:
        size = split.test if split.test >= 1 else split.test * len(labels)
        shares = counts * 0 + 1 / len(counts) if split.balanced else counts / len(labels)
        wanted = (shares * size).round().clip(lower=1).astype(int)
        if (wanted > counts - 2).any():
            raise CovnetError(
                f"The published split tests on {wanted.sum()} slices, too many for this data "
                f"({_counted(counts)}). Set --data.published.test to a share, such as 0.2."
            )
        parts = _parts(manifest, _draw(labels, wanted, seed).to_numpy())
    return add_validation(manifest, parts, seed, share=split.val, by_patient=False)


def add_validation(
    manifest: pd.DataFrame,
    parts: pd.Series,
    seed: int,
    *,
    share: float = VALIDATION_SHARE,
    by_patient: bool = True,
) -> pd.Series:
    """Move a share of each class's training patients, or slices, to validation."""
    training = manifest[parts == "train"]
    units = training["patient"] if by_patient else training.index.to_series()
    # A patient with several labels counts towards the rarest, which needs them most.
    rarity = units.groupby(training["label"]).transform("nunique")
    labels = training["label"].loc[rarity.groupby(units).idxmin()]
    wanted = (labels.value_counts() * share).round().clip(lower=1).astype(int)
    chosen = units.loc[_draw(labels, wanted, seed)]
    parts = parts.copy()
    parts.loc[units.index[units.isin(chosen)]] = "val"
    return parts


def check_parts(manifest: pd.DataFrame, *, by_patient: bool) -> None:
    """Refuse a split that shares patients against its protocol, or has a part without a class."""
    shared = manifest.groupby("patient")["part"].nunique().loc[lambda parts: parts > 1]
    if by_patient and len(shared):
        rows = manifest[manifest["patient"] == shared.index[0]].drop_duplicates("part")
        example = " and ".join(f"{row.path} ({row.part})" for row in rows.itertuples())
        raise CovnetError(
            f"The data's own split has {len(shared)} patient(s) in more than one part, such as the "
            f"one in {example}. Pass --data.fold=0 to split afresh by patient, or "
            "--data.protocol=published to keep the split and have its figures marked."
        )
    present = set(zip(manifest["part"], manifest["label"], strict=True))
    for label in manifest["label"].unique():
        for part in PARTS:
            if (part, label) not in present:
                raise CovnetError(
                    f"The {part} part has no slice of {label!r}: there are too few patients to "
                    f"split ({_counted(manifest.groupby('label')['patient'].nunique())}). "
                    "Add patients, lower --data.folds or try another --data.seed."
                )


def part_sizes(manifest: pd.DataFrame) -> dict[str, list[int]]:
    """Return each part's number of slices and of patients."""
    patients = {part: manifest["patient"][manifest["part"] == part] for part in PARTS}
    return {part: [len(own), own.nunique()] for part, own in patients.items()}


def _parts(manifest: pd.DataFrame, test: np.ndarray) -> pd.Series:
    return pd.Series(np.where(manifest.index.isin(test), "test", "train"), manifest.index)


def _draw(labels: pd.Series, wanted: pd.Series, seed: int) -> pd.Index:
    shuffled = labels.sample(frac=1, random_state=seed)
    return shuffled.index[shuffled.groupby(shuffled).cumcount() < shuffled.map(wanted)]


def _counted(counts: pd.Series) -> str:
    return ", ".join(f"{label}: {count}" for label, count in counts.items())


def _require(counts: pd.Series, folds: int, unit: str) -> None:
    if counts.min() < max(folds, 3):
        raise CovnetError(
            f"Too few {unit} to split ({_counted(counts)}): {folds} folds need at least "
            f"{max(folds, 3)} in every class. Add {unit} or lower --data.folds. If patients were "
            "told apart wrongly, give their ids in a table with --data.labels."
        )
