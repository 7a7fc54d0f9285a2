"""95 % intervals over patients, for figures between 0 and 1."""

from collections.abc import Callable
from typing import NotRequired, TypedDict

import numpy as np
from scipy import stats


class Figure(TypedDict):
    """A figure with its interval. What is not defined is None, and `reason` says why."""

    value: float | None
    low: float | None
    high: float | None
    reason: NotRequired[str]


def undefined(reason: str) -> Figure:
    """Return the figure that stands where none can be computed."""
    return {"value": None, "low": None, "high": None, "reason": reason}


def jackknife(value: float, left_out: np.ndarray, units: float) -> Figure:
    """Return a figure with a Wilson interval at its effective sample size.

    A patient's slices are alike, so they count for fewer than their number. The variance from
    leaving out one patient at a time says for how many (Korn and Graubard's approach to clustered
    proportions). Unlike a bootstrap, this keeps a width when the figure is 0 or 1.

    Args:
        value: The figure on all patients.
        left_out: The figure without each patient that contributes to it.
        units: The number of slices behind it, which the effective size cannot exceed.
    """
    patients = len(left_out)
    if patients < 2 or not np.isfinite(left_out).all():
        return {"value": value, "low": None, "high": None, "reason": "too few patients"}
    variance = (patients - 1) * left_out.var()
    # With no spread to learn from, take a patient's slices to be all alike.
    size = value * (1 - value) / variance if 0 < value < 1 and variance > 1e-12 else patients
    # A variance from few patients is itself uncertain.
    size *= (stats.norm.ppf(0.975) / stats.t.ppf(0.975, patients - 1)) ** 2
    size = min(max(size, min(patients, units)), units)
    z2 = stats.norm.ppf(0.975) ** 2 / size
    centre = (value + z2 / 2) / (1 + z2)
    half = np.sqrt(z2 * value * (1 - value) + z2**2 / 4) / (1 + z2)
    low, high = float(centre - half), float(centre + half)
    return {"value": value, "low": min(max(low, 0.0), value), "high": max(min(high, 1.0), value)}


def from_counts(
    counts: np.ndarray, score: Callable[[np.ndarray], np.ndarray], units: np.ndarray, reason: str
) -> Figure:
    """Return a figure that is a function of counts which add up over patients.

    Args:
        counts: (patients, ...) each patient's counts.
        score: Maps summed counts, with any leading axes, to the figure.
        units: (patients,) how much each patient contributes to the figure.
        reason: What to say if the figure is not defined.
    """
    total = counts.sum(0)
    with np.errstate(divide="ignore", invalid="ignore"):
        value, left_out = float(score(total)), score(total - counts[units > 0])
    return jackknife(value, left_out, units.sum()) if np.isfinite(value) else undefined(reason)
