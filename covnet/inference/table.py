"""The predictions table: a row per slice or scan, with `predicted` and `p_<class>`."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from covnet.inference.calibration import Calibration

DECIMALS = 6


def probability_columns(classes: Sequence[str]) -> list[str]:
    """Return the names of the columns that hold the classes' probabilities."""
    return [f"p_{name}" for name in classes]


def class_numbers(names: pd.Series, classes: Sequence[str]) -> np.ndarray:
    """Return each name's index among the classes."""
    return pd.Index(classes).get_indexer(pd.Index(names))


def ranked_classes(classes: Sequence[str]) -> Sequence[str]:
    """Return the classes that are set against the rest: the positive one, or each of more."""
    return classes[-1:] if len(classes) == 2 else classes


def slice_table(
    rows: pd.DataFrame,
    probabilities: np.ndarray,
    classes: Sequence[str],
    calibration: Calibration = Calibration(),
) -> pd.DataFrame:
    """Return the rows with a network's most probable class, and each class's calibrated risk."""
    probabilities = probabilities.astype(float)
    risks = calibration.risks(probabilities).round(DECIMALS)
    predicted = np.array(classes)[probabilities.round(DECIMALS).argmax(1)]
    columns = dict(zip(probability_columns(classes), risks.T, strict=True))
    return rows.assign(predicted=predicted, **columns)


def with_attention(slices: pd.DataFrame, scores: np.ndarray) -> pd.DataFrame:
    """Add `attention`, each slice's share in its scan's answer, from scores that may be -inf."""
    logits = pd.Series(scores.astype(float), slices.index)
    weights = (logits - logits.groupby(slices["scan"]).transform("max")).map(np.exp)
    shares = weights / weights.groupby(slices["scan"]).transform("sum")
    return slices.assign(attention=shares.round(DECIMALS))
