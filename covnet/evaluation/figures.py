"""Every classification figure of a predictions table, with intervals over patients."""

from collections.abc import Sequence
from typing import cast

import pandas as pd

from covnet.evaluation.calibration import brier, calibration_error
from covnet.evaluation.intervals import Figure
from covnet.evaluation.metrics import estimates, mean_rate


def _rescaled(figure: Figure, factor: float, offset: float) -> Figure:
    moved = {k: factor * v + offset if isinstance(v, float) else v for k, v in figure.items()}
    if factor < 0:
        moved["low"], moved["high"] = moved["high"], moved["low"]
    return cast("Figure", moved)


def classification_figures(table: pd.DataFrame, classes: Sequence[str]) -> dict[str, Figure]:
    """Return the figures of a table with `patient`, `label`, `predicted` and `p_<class>`."""
    figures = {name: estimate.figure() for name, estimate in estimates(table, classes).items()}
    return figures | {
        "youden": _rescaled(mean_rate(table, classes).figure(), 2, -1),
        "error_rate": _rescaled(figures["accuracy"], -1, 1),
        "brier": brier(table, classes).figure(),
        "calibration_error": calibration_error(table, classes).figure(),
    }
