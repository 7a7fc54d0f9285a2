"""Which run a checkpoint belongs to. Lying in a run's folder does not prove it."""

from pathlib import Path

import pandas as pd

from covnet.storage.cache import digest
from covnet.storage.checkpoint import plain_contents
from covnet.storage.run_folder import RunFolder
from covnet.storage.tables import read_csv

TRAINING_SET = "training_set"
"""The key under which a checkpoint has the `training_key` of its split."""


def training_key(split: pd.DataFrame) -> str:
    """Return a digest of the slices that a split trains on."""
    return digest(sorted(split["fingerprint"][split["part"] == "train"]))


def was_trained_in(checkpoint: Path, run: RunFolder) -> bool:
    """Say whether a checkpoint was trained on a run's split. An export does not say, and passes."""
    if (key := plain_contents(checkpoint).get(TRAINING_SET)) is None or not run.split.exists():
        return True
    return bool(key == training_key(read_csv(run.split, only=["part", "fingerprint"])))


def run_of(path: Path) -> RunFolder | None:
    """Return the run whose patients and results are those of the model in a file or a folder."""
    if (run := RunFolder.around(path)) is None:
        return None
    folds = run.fold_folders.values() or [run]
    if path.is_file():
        return run if any(was_trained_in(path, fold) for fold in folds) else None
    return run if all(was_trained_in(fold.best, fold) for fold in folds) else None
