"""Whether one model beats another on the same patients."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy import optimize, special

from covnet.errors import CovnetError
from covnet.evaluation.differences import Trainings
from covnet.evaluation.intervals import ALPHA, TOO_FEW_PATIENTS, Estimate, Limits, critical_value
from covnet.evaluation.metrics import COMPARABLE_METRICS, METRICS
from covnet.evaluation.predictions import Predictions

SECONDARY = "secondary"
"""What stands in place of a verdict, for every metric but the primary one."""
_MIN_PATIENTS = 5
_HETEROGENEITY_LEVEL = 0.1  # the customary level of Cochran's Q test
_SMALLEST_P = 1e-12
# With two trainings, Student's t allows for standard deviations that no metric between 0 and 1
# has. An AUC of 0.97 would then not beat one of 0.5.
_LARGEST_DEVIATION = 0.2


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
) -> pd.DataFrame:
    """Compare each model with the first, on each metric.

    Args:
        models: Each model's predictions, a table for each seed, all of the same patients.
        classes: The class names.
        metrics: What to compare. The first is the primary metric, and only it gets verdicts.
        margin: The largest difference that counts as equal.
        same_folds: Whether the models' tables of one seed have the same folds, so that they pair.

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
        | _compare(metric, model, baseline, same_folds=same_folds)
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
    metric: str, model: Trainings, baseline: Trainings, *, same_folds: bool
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
    if same_folds and len(model) == 1:
        samples = _between_folds(definition.estimate, model[0], baseline[0], tested)
    else:
        samples = [values - baseline_values] if same_folds else [values, baseline_values]
    limits = _with_training(difference, tested.limits, samples)
    low, high = limits(ALPHA)
    cautious_low, cautious_high = _with_training(difference, cautious.limits, samples)(ALPHA)
    # The interval is never widened across 0, where it would contradict the test.
    low = low if low > 0 else max(min(low, cautious_low), -1.0)
    high = high if high < 0 else min(max(high, cautious_high), 1.0)
    return row | {"difference": difference, "low": low, "high": high, "p": _p_value(limits)}


def _between_folds(
    estimate: Callable[[Predictions], Estimate],
    model: Predictions,
    baseline: Predictions,
    difference: Estimate,
) -> list[np.ndarray]:
    """Let the folds stand in for repeats, if they differ more than their patients explain."""
    if "fold" not in model.table:
        return []
    values, baseline_values = (
        pd.Series(
            {
                fold: estimate(Predictions(rows, side.classes)).value
                for fold, rows in side.table.groupby("fold")
            }
        )
        for side in (model, baseline)
    )
    by_fold = (values - baseline_values).dropna()
    variance = float(np.square(difference.influence).sum())
    if len(by_fold) < 2 or variance == 0:
        return []
    # A fold's variance is that of the whole difference, over the fold's share of the rows.
    shares = model.table["fold"].value_counts(normalize=True)[by_fold.index]
    cochrans_q = shares @ np.square(by_fold - np.average(by_fold, weights=shares)) / variance
    if special.chdtrc(len(by_fold) - 1, cochrans_q) > _HETEROGENEITY_LEVEL:
        return []
    return [by_fold.to_numpy()]


def _half_width(sample: np.ndarray, alpha: float) -> float:
    """Return half the t interval of a mean over trainings, or 0 for a single training."""
    if len(sample) < 2:
        return 0.0
    deviation = float(sample.std(ddof=1))
    by_t = critical_value(alpha, len(sample) - 1) * deviation
    at_most = critical_value(alpha) * max(deviation, _LARGEST_DEVIATION)
    return min(by_t, at_most) / float(np.sqrt(len(sample)))


def _with_training(
    difference: float, over_patients: Limits, samples: Sequence[np.ndarray]
) -> Limits:
    """Join the limits over patients with the t limits over trainings, by squaring and adding."""

    def limits(alpha: float) -> tuple[float, float]:
        low, high = over_patients(alpha)
        half = np.linalg.norm([_half_width(sample, alpha) for sample in samples])
        below, above = np.hypot([difference - low, high - difference], half)
        return float(difference - below), float(difference + above)

    return limits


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
