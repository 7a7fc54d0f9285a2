"""95 % intervals over patients, for metrics between 0 and 1.

A Clopper-Pearson limit is a quantile of the beta distribution that has the mean and the variance
of the sample with one more failure, or one more success. The same construction serves any metric:
add the one patient who would lower it most, or raise it most (as Fay and Feuer 1997 do for weighted
rates). So an interval stays wide where a class is rare, even if none of its patients was missed.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, NotRequired, TypedDict

import numpy as np
from scipy import special

_STEP = 1e-6  # of a numerical derivative


class Metric(TypedDict):
    """A metric with its interval. What is not defined is None, and `reason` says why."""

    value: float | None
    low: float | None
    high: float | None
    reason: NotRequired[str]


def undefined(reason: str) -> Metric:
    """Return the metric that stands where none can be computed."""
    return {"value": None, "low": None, "high": None, "reason": reason}


def without_interval(value: float) -> Metric:
    """Return a metric that rests on one patient."""
    return {"value": value, "low": None, "high": None, "reason": "too few patients"}


def freedom(left_out: np.ndarray) -> float:
    """Return a jackknife's degrees of freedom: fewer where a few patients make up its variance."""
    squares = np.square(left_out - left_out.mean())
    if squares.var() == 0:
        return len(squares) - 1
    return float(min(2 * len(squares) * squares.mean() ** 2 / squares.var(), len(squares) - 1))


class Extreme(NamedTuple):
    """A metric and its variance, had there been one more patient of the worst or the best kind."""

    value: float
    variance: float

    def quantile(self, level: float, inflation: float) -> float:
        """Return a quantile of the beta distribution around the value."""
        if not (0 < self.value < 1 and self.variance > 0):
            return self.value
        size = self.value * (1 - self.value) / (self.variance * inflation)
        return float(special.betaincinv(self.value * size, (1 - self.value) * size, level))


@dataclass(frozen=True)
class Estimate:
    """All that intervals and comparisons need to know of a metric.

    Attributes:
        value: The metric on all patients; NaN if it is not defined.
        left_out: The metric without each patient, in the order of their sorted ids.
        worst: The metric with one more patient, who lowers it most.
        best: The same with the one who raises it most.
        reason: What to say if it is not defined.
        inflation: A factor on all variances, where patients' results are not independent.
        bias: How much noise alone may have added to the value.
    """

    value: float
    left_out: np.ndarray
    worst: Extreme
    best: Extreme
    reason: str
    inflation: float = 1.0
    bias: float = 0.0

    def metric(self) -> Metric:
        """Return the value with its interval."""
        if not np.isfinite(self.value):
            return undefined(self.reason)
        if not np.isfinite(self.left_out).all():
            return without_interval(self.value)
        low = self.worst.quantile(0.025, self.inflation) - self.bias
        high = self.best.quantile(0.975, self.inflation)
        return {
            "value": self.value,
            "low": min(max(low, 0.0), self.value),
            "high": max(min(high, 1.0), self.value),
        }


def from_counts(
    counts: np.ndarray,
    score: Callable[[np.ndarray], np.ndarray],
    possible: np.ndarray,
    reason: str,
    inflation: float = 1.0,
) -> Estimate:
    """Estimate a metric that is a function of counts which add up over patients.

    Args:
        counts: (patients, ...) each patient's counts.
        score: Maps summed counts, with any leading axes, to the metric.
        possible: (kinds, ...) the counts that one more patient could have, at the extremes.
        reason: What to say if it is not defined.
        inflation: A factor on the variance.
    """
    total = counts.sum(0)

    def extreme(further: np.ndarray) -> Extreme:
        value, everyone = score(total + further), np.concatenate([counts, further[None]])
        # A patient's slices move together, so they count for fewer than their number.
        influence = (score(total + further + _STEP * everyone) - value) / _STEP
        return Extreme(float(value), float(np.square(influence).sum()))

    with np.errstate(divide="ignore", invalid="ignore"):
        moved = score(total + possible)
        worst, best = extreme(possible[moved.argmin()]), extreme(possible[moved.argmax()])
        return Estimate(float(score(total)), score(total - counts), worst, best, reason, inflation)


def typical_size(rows: np.ndarray) -> np.ndarray:
    """Return the usual number of rows of a patient who has any, for each column of counts."""
    return np.asarray(rows.sum(0) / np.count_nonzero(rows, axis=0).clip(min=1))
