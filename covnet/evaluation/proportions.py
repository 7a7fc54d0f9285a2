"""Confidence limits for a proportion, and for the difference between two paired proportions."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy import optimize, special

from covnet.evaluation.intervals import (
    ALPHA,
    Estimate,
    critical_value,
    effective_size,
    influence_of,
    satterthwaite,
)

Interval = Callable[[float, float, float], tuple[float, float]]
"""Maps a share, a sample size and a significance level to the confidence limits."""


def clopper_pearson(share: float, size: float, alpha: float) -> tuple[float, float]:
    """Return the limits of Clopper and Pearson (1934). The size need not be a whole number.

    >>> np.round(clopper_pearson(1.0, 5, 0.05), 3).tolist()
    [0.478, 1.0]
    """
    hits, misses = share * size, (1 - share) * size
    low = special.betaincinv(hits, misses + 1, alpha / 2) if hits > 0 else 0.0
    high = special.betaincinv(hits + 1, misses, 1 - alpha / 2) if misses > 0 else 1.0
    return float(low), float(high)


def wilson(share: float, size: float, alpha: float) -> tuple[float, float]:
    """Return the score limits of Wilson (1927). The size need not be a whole number.

    >>> np.round(wilson(1.0, 5, 0.05), 3).tolist()
    [0.566, 1.0]
    """
    weight = critical_value(alpha) ** 2 / size
    half = np.sqrt(weight * share * (1 - share) + weight**2 / 4)
    low, high = (share + weight / 2 + np.array([-half, half])) / (1 + weight)
    # Rounding must not move a limit past 0, 1 or the share itself.
    return float(np.clip(low, 0, share)), float(np.clip(high, share, 1))


class Proportion(NamedTuple):
    """The counts behind a metric such as sensitivity.

    Attributes:
        hits: Each patient's number of rows in the numerator.
        rows: Each patient's number of rows in the denominator.
        reason: What to say if the denominator is 0.
        inflation: A factor on the variance, for the dependence between folds.
    """

    hits: np.ndarray
    rows: np.ndarray
    reason: str
    inflation: float = 1.0

    def estimate(self, interval: Interval = clopper_pearson) -> Estimate:
        """Return the proportion, with an interval at the effective sample size."""
        if not self.rows.any():
            return Estimate.undefined(self.reason)
        share = float(self.hits.sum() / self.rows.sum())
        if np.count_nonzero(self.rows) < 2:
            return Estimate(share)
        influence = influence_of(self.hits - share * self.rows, self.rows)
        degrees = satterthwaite(influence[self.rows > 0])
        size = effective_size(influence, self.rows, share * (1 - share), degrees)
        return Estimate(share, partial(interval, share, size / self.inflation), influence)


def bounded_score(
    counts: np.ndarray, score: Callable[[np.ndarray], np.ndarray], reason: str, inflation: float = 1
) -> Estimate:
    """Estimate a score between 0 and 1 that varies by degrees, such as Dice or the Brier score.

    The limits are Clopper-Pearson's at Korn and Graubard's effective size `p (1 - p) / variance`.
    A jackknife over patients gives the variance, with Satterthwaite's degrees of freedom.

    Args:
        counts: (patients, ...) numbers that add up over the patients.
        score: Maps their sums, with any leading axes, to the score.
        reason: What to say if the score is not defined.
        inflation: A factor on the variance, for the dependence between folds.
    """
    total = counts.sum(0)
    with np.errstate(divide="ignore", invalid="ignore"):
        value, left_out = float(score(total)), score(total - counts)
    if not np.isfinite(value):
        return Estimate.undefined(reason)
    if (patients := len(counts)) < 2 or not np.isfinite(left_out).all():
        return Estimate(value)
    influence = (left_out.mean() - left_out) * np.sqrt((patients - 1) / patients)
    variance, size = np.square(influence).sum(), float(patients)
    if 0 < value < 1 and variance > 1e-12:
        reduction = (critical_value(ALPHA) / critical_value(ALPHA, satterthwaite(influence))) ** 2
        size = max(value * (1 - value) / variance * reduction, patients)
    return Estimate(value, partial(clopper_pearson, value, size / inflation), influence)


def paired_difference(model: Sequence[Proportion], baseline: Sequence[Proportion]) -> Estimate:
    """Return the difference in a proportion of the same rows, with Tango's (1998) limits.

    Args:
        model: The counts of each training of one model, which are averaged.
        baseline: The same for the model that is subtracted.
    """
    rows = baseline[0].rows
    if not rows.any():
        return Estimate.undefined(baseline[0].reason)
    gains = np.array([first.hits - second.hits for first in model for second in baseline])
    gained, lost = (side.clip(min=0).mean(0).sum() / rows.sum() for side in (gains, -gains))
    difference = float(gained - lost)
    if (patients := int(np.count_nonzero(rows))) < 2:
        return Estimate(difference)
    influence = influence_of(gains.mean(0) - difference * rows, rows)
    size = effective_size(influence, rows, gained + lost - difference**2, patients - 1)
    inflation = min(proportion.inflation for proportion in (*model, *baseline))
    return Estimate(difference, partial(tango, gained, lost, size / inflation), influence)


def tango(gained: float, lost: float, size: float, alpha: float) -> tuple[float, float]:
    """Return Tango's score interval for the difference `gained - lost`.

    Args:
        gained: The share of pairs in which only the first of the two is a hit.
        lost: The share in which only the second is.
        size: The number of pairs.
        alpha: The significance level.

    >>> np.round(tango(13 / 20, 0, 20, 0.05), 2).tolist()
    [0.38, 0.82]
    """

    def upper_limit(gained: float, lost: float) -> float:
        def excess(delta: float) -> float:
            # The most likely share of lost pairs, given the difference, solves a quadratic.
            linear = (2 - gained + lost) * delta - gained - lost
            root = np.sqrt(max(linear**2 + 8 * lost * delta * (1 - delta), 0))
            variance = ((root - linear) / 2 + delta * (1 - delta)) / size
            return float(delta - gained + lost - critical_value(alpha) * np.sqrt(max(variance, 0)))

        # Without any discordant pair, the estimate itself is a root too, and must be passed over.
        start = gained - lost + 1e-12
        if start >= 1 or excess(start) >= 0:
            return min(start, 1.0)
        return float(optimize.brentq(excess, start, 1))

    return -upper_limit(lost, gained), upper_limit(gained, lost)
