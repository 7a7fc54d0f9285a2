"""The metrics of a predictions table, with 95 % intervals over patients."""

from collections.abc import Iterable, Sequence

import numpy as np
import pandas as pd

from covnet.evaluation.intervals import Metric
from covnet.evaluation.metrics import METRICS, VALIDATION_METRICS
from covnet.evaluation.predictions import Predictions

BY_CLASS = ("sensitivity", "specificity", "auc")


def measure(predictions: Predictions, names: Iterable[str] = METRICS) -> dict[str, Metric]:
    """Return those of some metrics that apply to the predictions. By default it tries all."""
    rows = {name: METRICS[name] for name in names if METRICS[name].applies(predictions)}
    return {name: row.estimate(predictions).metric() for name, row in rows.items()}


def classification_metrics(table: pd.DataFrame, classes: Sequence[str]) -> dict[str, Metric]:
    """Return the metrics of a table with `patient`, `label`, `predicted` and `p_<class>`."""
    return measure(Predictions(table, classes))


def validation_metrics(table: pd.DataFrame, classes: Sequence[str]) -> dict[str, float]:
    """Return the values that training logs. A metric that is not defined is left out."""
    predictions = Predictions(table, classes)
    values = {name: METRICS[name].estimate(predictions).value for name in VALIDATION_METRICS}
    return {name: value for name, value in values.items() if not np.isnan(value)}


def by_class(table: pd.DataFrame, classes: Sequence[str]) -> dict[str, dict[str, Metric]]:
    """Return the sensitivity, specificity and AUC of each class against the rest."""
    metrics = {}
    for name in classes:
        rest = f"not {name}"
        against_rest = table.filter(["patient", "fold", f"p_{name}"]).assign(
            **{key: np.where(table[key] == name, name, rest) for key in ("label", "predicted")}
        )
        if "margin" in table:
            against_rest["margin"] = table["margin"] * (1 if name == classes[-1] else -1)
        metrics[name] = measure(Predictions(against_rest, [rest, name]), BY_CLASS)
    return metrics
