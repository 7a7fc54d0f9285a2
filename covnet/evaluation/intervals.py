"""An estimate with its confidence limits, and the rules for combining estimates.

Patients are independent, and the rows of one patient are not. So every variance in this package is
a sum over patients. `docs/reference/statistics.md` has the formulas and their sources.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NotRequired, TypedDict

import numpy as np
from scipy import special

ALPHA = 0.05
TOO_FEW_PATIENTS = "too few patients"

Limits = Callable[[float], tuple[float, float]]
"""Maps a significance level, such as 0.05, to the lower and the upper confidence limit."""


class Metric(TypedDict):
    """A metric with its 95 % interval. What is not defined is None, and `reason` says why."""

    value: float | None
    low: float | None
    high: float | None
    reason: NotRequired[str]


def undefined(reason: str) -> Metric:
    """Return the metric that stands where none can be computed."""
    return {"value": None, "low": None, "high": None, "reason": reason}


@dataclass(frozen=True)
class Estimate:
    """A metric, or a difference between two models, with its uncertainty.

    Attributes:
        value: The estimate, or NaN if it is not defined.
        limits: Its confidence limits, or None if it has none.
        influence: Each patient's part in the error of the estimate, in the order of their sorted
            ids. The sum of the squares is the variance.
        reason: Why the value or the limits are missing.
    """

    value: float
    limits: Limits | None = None
    influence: np.ndarray = field(default_factory=lambda: np.zeros(0))
    reason: str = TOO_FEW_PATIENTS

    @classmethod
    def undefined(cls, reason: str) -> "Estimate":
        """Return the estimate that stands where none can be computed."""
        return cls(np.nan, reason=reason)

    def metric(self) -> Metric:
        """Return the value with its 95 % interval."""
        if np.isnan(self.value):
            return undefined(self.reason)
        if self.limits is None:
            return {"value": self.value, "low": None, "high": None, "reason": self.reason}
        low, high = self.limits(ALPHA)
        return {"value": self.value, "low": float(low), "high": float(high)}

    def transformed(self, function: Callable[[float], float]) -> "Estimate":
        """Apply a rising or a falling function to the value and to both limits.

        >>> accuracy = Estimate(0.75, lambda alpha: (0.5, 1.0))
        >>> accuracy.transformed(lambda share: 1 - share).metric()
        {'value': 0.25, 'low': 0.0, 'high': 0.5}
        """
        if (limits := self.limits) is None:
            return Estimate(float(function(self.value)), reason=self.reason)

        def new_limits(alpha: float) -> tuple[float, float]:
            low, high = sorted(map(function, limits(alpha)))
            return low, high

        direction = np.sign(function(1.0) - function(0.0))
        return Estimate(float(function(self.value)), new_limits, direction * self.influence)


def weighted_sum(estimates: Sequence[Estimate], weights: Sequence[float]) -> Estimate:
    """Combine estimates on the same patients by the MOVER method of Zou and Donner (2008).

    The distance from the sum to its lower limit is `sqrt(d @ R @ d)`. Here `d` holds each term's
    weighted distance to the limit that lowers the sum, and `R` holds the terms' correlations. The
    upper limit follows in the same way.
    """
    factors = np.array(weights, float)
    values = np.array([estimate.value for estimate in estimates])
    total = float(factors @ values)
    known_limits = [estimate.limits for estimate in estimates if estimate.limits is not None]
    if len(known_limits) < len(estimates):
        # The reason of a term without a value comes before that of a term without limits.
        worst = max(estimates, key=lambda term: (np.isnan(term.value), term.limits is None))
        return Estimate(total, reason=worst.reason)
    influences = factors[:, None] * np.stack([estimate.influence for estimate in estimates])
    directions = influences / np.linalg.norm(influences, axis=1, keepdims=True).clip(min=1e-12)
    correlations = directions @ directions.T
    np.fill_diagonal(correlations, 1)

    def limits(alpha: float) -> tuple[float, float]:
        ends = np.array([term_limits(alpha) for term_limits in known_limits])
        shifts = np.sort(factors[:, None] * (ends - values[:, None]), axis=1).T
        below, above = (np.sqrt(max(shift @ correlations @ shift, 0)) for shift in shifts)
        return total - below, total + above

    return Estimate(total, limits, influences.sum(0))


def mean_of(estimates: Sequence[Estimate]) -> Estimate:
    """Return the mean of some estimates, such as one for each class."""
    if len(estimates) == 1:
        return estimates[0]
    return weighted_sum(estimates, [1 / len(estimates)] * len(estimates))


def critical_value(alpha: float, degrees_of_freedom: float = np.inf) -> float:
    """Return the two-sided critical value of Student's t, or by default of the normal distribution.

    >>> round(critical_value(0.05), 2), round(critical_value(0.05, 4), 2)
    (1.96, 2.78)
    """
    if np.isinf(degrees_of_freedom):
        return float(-special.ndtri(alpha / 2))
    return float(-special.stdtrit(degrees_of_freedom, alpha / 2))


def t_limits(value: float, error: float, degrees: float, alpha: float) -> tuple[float, float]:
    """Return the symmetric limits for a standard error with some degrees of freedom."""
    half = critical_value(alpha, degrees) * error
    return value - half, value + half


def influence_of(residuals: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return each patient's influence on a mean, from their sum of residuals and their rows."""
    patients = int(np.count_nonzero(rows))
    return np.asarray(residuals / rows.sum() * np.sqrt(patients / max(patients - 1, 1)))


def satterthwaite(influence: np.ndarray) -> float:
    """Return the degrees of freedom of a variance. They are few if a few patients make it up."""
    squares, most = np.square(influence), max(len(influence) - 1, 1)
    if squares.var() == 0:
        return most
    return float(min(2 * len(squares) * squares.mean() ** 2 / squares.var(), most))


def kish_size(rows: np.ndarray) -> float:
    """Return how many patients of equal weight are worth as much as patients with these rows.

    >>> kish_size(np.array([1, 1, 0])), kish_size(np.array([1, 3]))
    (2.0, 1.6)
    """
    return float(rows.sum() ** 2 / np.square(rows).sum())


def effective_size(
    influence: np.ndarray, rows: np.ndarray, row_variance: float, degrees: float
) -> float:
    """Return how many independent rows would be as informative (Korn and Graubard 1998).

    That is the number of rows over the design effect, reduced if that effect is itself uncertain.
    It is at least the size that holds if all rows of a patient are alike. So with one
    row for each patient, it is the number of patients.

    Args:
        influence: Each patient's influence on the mean of the rows.
        rows: The number of rows of each patient.
        row_variance: The variance of a single row.
        degrees: The degrees of freedom of the variance of the mean.
    """
    count = float(rows.sum())
    if_rows_are_alike = kish_size(rows)
    if np.count_nonzero(rows) < 2 or row_variance < 1e-12:
        return if_rows_are_alike
    design_effect = np.square(influence).sum() * count / row_variance
    reduction = (critical_value(ALPHA, count - 1) / critical_value(ALPHA, degrees)) ** 2
    return float(max(count / max(design_effect, 1) * reduction, if_rows_are_alike))
