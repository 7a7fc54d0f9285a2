"""Whether one model beats another on the same patients."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from scipy import special

from covnet.errors import CovnetError
from covnet.evaluation.intervals import Estimate, freedom
from covnet.evaluation.metrics import estimates

METRICS = ("accuracy", "auc", "balanced_accuracy", "sensitivity", "specificity")
_MIN_PATIENTS = 5
_RISK = 0.05
# The patients' variance is widened for the folds already. With the one degree of freedom of two
# repeats, a second repeat would make a clear difference inconclusive.
_REPEAT_DEGREES = 5
_UNSEEN = 2  # patients on whom the models disagree


def compare_tables(
    models: Mapping[str, Sequence[pd.DataFrame]],
    classes: Sequence[str],
    metrics: Sequence[str] = ("accuracy", "auc"),
    margin: float = 0.02,
    *,
    same_folds: bool = False,
) -> pd.DataFrame:
    """Compare each model with the first, on each metric.

    Args:
        models: Each model's predictions, a table for each seed, all of the same patients.
        classes: The class names.
        metrics: What to compare.
        margin: The largest difference that counts as equal.
        same_folds: Whether the models' tables of one seed have the same folds, so that they pair.

    Returns:
        A row per model and metric. Intervals and `p` have Bonferroni's correction for all rows.
    """
    if not metrics or not set(metrics) <= set(METRICS):
        raise CovnetError(f"Compare on one or more of: {', '.join(METRICS)}.")
    if not 0 <= margin < 1:
        raise CovnetError(f"The margin is {margin:g}. Give a share, such as 0.02 for two points.")
    (first, baseline), *others = [
        (name, [estimates(table, classes) for table in seeds]) for name, seeds in models.items()
    ]
    tests = len(others) * len(metrics)
    rows = []
    for name, seeds in others:
        for metric in metrics:
            own, base = ([seed[metric] for seed in side] for side in (seeds, baseline))
            names = {"model": name, "baseline": first, "metric": metric}
            counts = {"seeds": len(own), "baseline_seeds": len(base)}
            rows.append(names | counts | _paired(own, base, tests, margin, same_folds))
    return pd.DataFrame(rows)


def _paired(
    own: list[Estimate], base: list[Estimate], tests: int, margin: float, same_folds: bool
) -> dict[str, float | str]:
    """Compare the means over seeds, allowing for other patients and for other seeds."""
    value, base_value = (float(np.mean([e.value for e in side])) for side in (own, base))
    difference = value - base_value
    found = {"value": value, "baseline_value": base_value, "difference": difference}
    left_out = np.mean([e.left_out for e in own], 0) - np.mean([e.left_out for e in base], 0)
    patients = len(left_out)
    if patients < _MIN_PATIENTS or not np.isfinite(left_out).all():
        reason = "too few patients" if np.isfinite(difference) else own[0].reason
        return {
            **found,
            "low": np.nan,
            "high": np.nan,
            "verdict": f"not defined: {reason}",
            "p": np.nan,
        }
    inflation = np.mean([e.inflation for e in (*own, *base)])
    # Models that agree on all patients so far may still differ on the next few.
    step = np.mean([e.best.value - e.worst.value for e in (*own, *base)])
    seen = (patients - 1) * left_out.var() * inflation
    parts = [(max(seen, _UNSEEN * step**2), freedom(left_out))]
    sides = [np.array([e.value for e in side]) for side in (own, base)]
    parts += [
        (values.var(ddof=1) / len(values), max(len(values) - 1, _REPEAT_DEGREES * same_folds))
        for values in ([sides[0] - sides[1]] if same_folds else sides)
        if len(values) > 1
    ]
    variance = sum(part for part, _ in parts)
    degrees = variance**2 / sum(part**2 / own for part, own in parts)  # Satterthwaite
    half = special.stdtrit(degrees, 1 - _RISK / tests / 2) * np.sqrt(variance)
    low, high = max(difference - half, -1.0), min(difference + half, 1.0)
    p = min(2 * tests * special.stdtr(degrees, -abs(difference) / np.sqrt(variance)), 1.0)
    return {**found, "low": low, "high": high, "verdict": _verdict(low, high, margin), "p": p}


def _verdict(low: float, high: float, margin: float) -> str:
    if -margin <= low and high <= margin:
        return "equal"
    return "better" if low > 0 else "worse" if high < 0 else "inconclusive"
