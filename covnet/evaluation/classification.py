"""Every classification metric of a predictions table, with intervals over patients."""

from collections.abc import Sequence
from typing import cast

import pandas as pd

from covnet.evaluation.calibration import brier, calibration_error
from covnet.evaluation.intervals import Metric
from covnet.evaluation.metrics import estimates


def rescaled(metric: Metric, factor: float, offset: float) -> Metric:
    """Return a linear function of a metric, with its interval."""
    moved = {k: factor * v + offset if isinstance(v, float) else v for k, v in metric.items()}
    if factor < 0:
        moved["low"], moved["high"] = moved["high"], moved["low"]
    return cast("Metric", moved)


def classification_metrics(table: pd.DataFrame, classes: Sequence[str]) -> dict[str, Metric]:
    """Return the metrics of a table with `patient`, `label`, `predicted` and `p_<class>`."""
    metrics = {name: estimate.metric() for name, estimate in estimates(table, classes).items()}
    youden = rescaled(metrics.pop("mean_rate"), 2, -1)
    return metrics | {
        "youden": youden,
        "error_rate": rescaled(metrics["accuracy"], -1, 1),
        "brier": brier(table, classes).metric(),
        "calibration_error": calibration_error(table, classes).metric(),
    }
