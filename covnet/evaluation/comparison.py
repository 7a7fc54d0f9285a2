"""Whether one model beats another on the same patients."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from scipy import optimize

from covnet.errors import CovnetError
from covnet.evaluation.differences import Trainings
from covnet.evaluation.intervals import ALPHA, TOO_FEW_PATIENTS, Estimate, Limits
from covnet.evaluation.metrics import COMPARABLE_METRICS, METRICS
from covnet.evaluation.predictions import Predictions
from covnet.evaluation.training_spread import with_folds, with_repeats

SECONDARY = "secondary"
"""What stands in place of a verdict, for every metric but the primary one."""
_MIN_PATIENTS = 5
_SMALLEST_P = 1e-12


def check_metrics(metrics: Sequence[str]) -> None:
    """Refuse metrics on which models cannot be compared."""
    if not metrics or not set(metrics) <= set(COMPARABLE_METRICS):
        raise CovnetError(f"Compare on one or more of: {', '.join(COMPARABLE_METRICS)}.")


def compare_tables(
    models: Mapping[str, Sequence[pd.DataFrame]],
    classes: Sequence[str],
    metrics: Sequence[str] = ("auc", "accuracy"),
    margin: float = 0.02,
    *,
    same_folds: bool = False,
    only_folds_vary: bool = False,
) -> pd.DataFrame:
    """Compare each model with the first, on each metric.

    Args:
        models: Each model's predictions, a table for each seed, all of the same patients.
        classes: The class names.
        metrics: What to compare. The first is the primary metric, and only it gets verdicts.
        margin: The largest difference that counts as equal.
        same_folds: Whether the models' tables of one seed have the same folds, so that they pair.
        only_folds_vary: Whether such repeats differ only by drawing new folds, as those of fitted
            heads do. The folds of a repeat then share no luck, such as good initial weights.

    Returns:
        A row per model and metric, with the difference and its own 95 % interval. The p-values of
        each metric have Holm's correction for the number of models.
    """
    check_metrics(metrics)
    if not 0 <= margin < 1:
        raise CovnetError(f"The margin is {margin:g}. Give a share, such as 0.02 for two points.")
    (first, baseline), *others = [
        (name, [Predictions(table, classes) for table in seeds]) for name, seeds in models.items()
    ]
    rows: list[dict[str, Any]] = [
        {"model": name, "baseline": first, "metric": metric}
        | {"seeds": len(model), "baseline_seeds": len(baseline)}
        | _compare(metric, model, baseline, same_folds=same_folds, only_folds_vary=only_folds_vary)
        for name, model in others
        for metric in metrics
    ]
    for metric in metrics:
        family = [row for row in rows if row["metric"] == metric and "verdict" not in row]
        for row, p in zip(family, holm([row["p"] for row in family]), strict=True):
            row["p"] = p
            row["verdict"] = _verdict(row, margin) if metric == metrics[0] else SECONDARY
    table = pd.DataFrame(rows)
    return table[[*table.columns.drop(["verdict", "p"]), "verdict", "p"]]


def holm(p_values: Sequence[float]) -> list[float]:
    """Return the p-values with Holm's (1979) correction for their number.

    >>> holm([0.04, 0.01, 0.03])
    [0.06, 0.03, 0.06]
    """
    order, adjusted = np.argsort(p_values), np.empty(len(p_values))
    adjusted[order] = np.maximum.accumulate(np.sort(p_values) * np.arange(len(order), 0, -1))
    return list(map(float, adjusted.clip(max=1)))


def _compare(
    metric: str, model: Trainings, baseline: Trainings, *, same_folds: bool, only_folds_vary: bool
) -> dict[str, Any]:
    """Compare the means over trainings, allowing for other patients and for other trainings."""
    definition = METRICS[metric]
    assert definition.difference is not None
    values, baseline_values = (
        np.array([definition.estimate(predictions).value for predictions in side])
        for side in (model, baseline)
    )
    difference = float(values.mean() - baseline_values.mean())
    row = {"value": values.mean(), "baseline_value": baseline_values.mean()}
    tested, cautious = definition.difference(model, baseline)
    if tested.limits is None or cautious.limits is None or len(tested.influence) < _MIN_PATIENTS:
        reason = tested.reason if np.isnan(difference) else TOO_FEW_PATIENTS
        no_test = dict.fromkeys(("low", "high", "p"), np.nan)
        return row | {"difference": difference, **no_test, "verdict": f"not defined: {reason}"}
    if same_folds and (len(model) == 1 or only_folds_vary):
        repeats = list(map(partial(_by_fold, definition.estimate), model, baseline))
        limits, cautious_limits = (with_folds(one, repeats) for one in (tested, cautious))
    else:
        samples = [values - baseline_values] if same_folds else [values, baseline_values]
        limits, cautious_limits = (with_repeats(one, samples) for one in (tested, cautious))
    (low, high), (cautious_low, cautious_high) = limits(ALPHA), cautious_limits(ALPHA)
    # The interval is never widened across 0, where it would contradict the test.
    low = low if low > 0 else max(min(low, cautious_low), -1.0)
    high = high if high < 0 else min(max(high, cautious_high), 1.0)
    return row | {"difference": difference, "low": low, "high": high, "p": _p_value(limits)}


def _by_fold(
    estimate: Callable[[Predictions], Estimate], model: Predictions, baseline: Predictions
) -> pd.DataFrame:
    """Return the `difference` in each fold that has one, and the fold's `share` of the rows."""
    if "fold" not in model.table:
        return pd.DataFrame(columns=["difference", "share"])
    values, baseline_values = (
        pd.Series(
            {
                fold: estimate(Predictions(rows, side.classes)).value
                for fold, rows in side.table.groupby("fold")
            }
        )
        for side in (model, baseline)
    )
    shares = model.table["fold"].value_counts(normalize=True)
    return pd.DataFrame({"difference": values - baseline_values, "share": shares}).dropna()


def _p_value(limits: Limits) -> float:
    """Return the significance level at which the interval just reaches 0."""

    def gap(log_alpha: float) -> float:
        low, high = limits(np.exp(log_alpha))
        return max(low, -high)

    smallest, largest = np.log([_SMALLEST_P, 1 - 1e-9])
    if gap(largest) <= 0:
        return 1.0
    if gap(smallest) >= 0:
        return _SMALLEST_P
    return float(np.exp(optimize.brentq(gap, smallest, largest, xtol=1e-9)))


def _verdict(row: Mapping[str, Any], margin: float) -> str:
    if -margin <= row["low"] and row["high"] <= margin:
        return "equal"
    if row["p"] < ALPHA:
        return "better" if row["difference"] > 0 else "worse"
    return "inconclusive"
