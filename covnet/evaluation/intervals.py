"""95 % intervals over patients, for metrics between 0 and 1."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NotRequired, TypedDict

import numpy as np
from scipy import stats


class Metric(TypedDict):
    """A metric with its interval. What is not defined is None, and `reason` says why."""

    value: float | None
    low: float | None
    high: float | None
    reason: NotRequired[str]


def undefined(reason: str) -> Metric:
    """Return the metric that stands where none can be computed."""
    return {"value": None, "low": None, "high": None, "reason": reason}


def jackknife(value: float, left_out: np.ndarray, units: float) -> Metric:
    """Return a metric with a Clopper-Pearson interval at its effective sample size.

    A patient's slices are alike, so they count for fewer than their number. The variance from
    leaving out one patient at a time says for how many (Korn and Graubard's approach to clustered
    proportions). Unlike a bootstrap, this keeps a width when the metric is 0 or 1.

    Args:
        value: The metric on all patients.
        left_out: The metric without each patient that contributes to it.
        units: The number of slices behind it, which the effective size cannot exceed.
    """
    patients = len(left_out)
    if patients < 2 or not np.isfinite(left_out).all():
        return {"value": value, "low": None, "high": None, "reason": "too few patients"}
    variance = (patients - 1) * left_out.var()
    # With no spread to learn from, take a patient's slices to be all alike.
    size = value * (1 - value) / variance if 0 < value < 1 and variance > 1e-12 else patients
    size *= (stats.norm.ppf(0.975) / stats.t.ppf(0.975, _freedom(left_out))) ** 2
    size = min(max(size, min(patients, units)), units)
    hits, misses = value * size, (1 - value) * size
    low = float(stats.beta.ppf(0.025, hits, misses + 1)) if hits > 0 else 0.0
    high = float(stats.beta.ppf(0.975, hits + 1, misses)) if misses > 0 else 1.0
    return {"value": value, "low": min(max(low, 0.0), value), "high": max(min(high, 1.0), value)}


def _freedom(left_out: np.ndarray) -> float:
    """Return the variance's degrees of freedom: fewer where a few patients make up most of it."""
    squares = np.square(left_out - left_out.mean())
    if squares.var() == 0:
        return len(squares) - 1
    return float(min(2 * len(squares) * squares.mean() ** 2 / squares.var(), len(squares) - 1))


@dataclass(frozen=True)
class Estimate:
    """A metric on all patients and without each, which is all that intervals and comparisons need.

    Attributes:
        value: The metric on all patients; NaN if it is not defined.
        left_out: The metric without each patient that contributes to it.
        units: The most independent observations that it can be worth.
        reason: What to say if it is not defined.
        bias: How much noise alone may have added to the value.
    """

    value: float
    left_out: np.ndarray
    units: float
    reason: str
    bias: float = 0.0

    def metric(self) -> Metric:
        """Return the value with its interval."""
        if not np.isfinite(self.value):
            return undefined(self.reason)
        metric = jackknife(self.value, self.left_out, self.units)
        if metric["low"] is not None:
            metric["low"] = max(metric["low"] - self.bias, 0.0)
        return metric


def from_counts(
    counts: np.ndarray, score: Callable[[np.ndarray], np.ndarray], units: np.ndarray, reason: str
) -> Estimate:
    """Estimate a metric that is a function of counts which add up over patients.

    Args:
        counts: (patients, ...) each patient's counts.
        score: Maps summed counts, with any leading axes, to the metric.
        units: (patients,) how much each patient contributes to it.
        reason: What to say if it is not defined.
    """
    total = counts.sum(0)
    with np.errstate(divide="ignore", invalid="ignore"):
        value, left_out = float(score(total)), score(total - counts[units > 0])
    return Estimate(value, left_out, units.sum(), reason)
