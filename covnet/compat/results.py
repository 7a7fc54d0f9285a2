"""The predictions of runs of formats 1 and 2."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from covnet.data.labelling import is_inferred
from covnet.storage.tables import read_csv


def upgraded_predictions(slices: pd.DataFrame, about: dict[str, Any]) -> pd.DataFrame:
    """Return the rows of a stored `predictions.csv` in today's form.

    Args:
        slices: The rows.
        about: The run's `metrics.json`.
    """
    # Format 1 has only each fold's count.
    if "folds" in about and "fold" not in slices and "adaptations" not in about:
        sizes = [fold["counts"]["slices"] for fold in about["folds"]]
        slices = slices.assign(fold=np.repeat(range(len(sizes)), sizes))
    return slices.assign(scan=slices["scan"].mask(is_inferred(slices["scan"]), slices["path"]))


def has_groups_as_scans(folder: Path) -> bool:
    """Say whether results take an inferred patient for one scan, as formats 1 and 2 did."""
    return bool(is_inferred(read_csv(folder / "predictions.csv", only=["scan"])["scan"]).any())
