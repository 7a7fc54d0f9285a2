"""The limits of a difference between two models, widened for the spread between trainings."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from covnet.evaluation.intervals import Estimate, Limits, critical_value, t_limits


def with_repeats(difference: Estimate, samples: Sequence[np.ndarray]) -> Limits:
    """Add the variance between repeats, by the method of Cochran and Cox (1950).

    The variances are added. The critical value is the mean of their own critical values, each
    weighted by its variance.

    Args:
        difference: The difference between the means over the repeats, with limits over patients.
        samples: Its value in each repeat or, if the repeats do not pair, each model's values.
    """
    over_patients = difference.limits
    assert over_patients is not None
    repeated = [sample for sample in samples if len(sample) > 1]
    variances = np.array([sample.var(ddof=1) / len(sample) for sample in repeated])
    if not variances.any():
        return over_patients

    def limits(alpha: float) -> tuple[float, float]:
        normal = critical_value(alpha)
        students = np.array([critical_value(alpha, len(sample) - 1) for sample in repeated])
        # The limits over patients need not be symmetric, so each side has its own variance.
        sides = np.square((np.array(over_patients(alpha)) - difference.value) / normal)
        below, above = (normal * sides + students @ variances) / np.sqrt(sides + variances.sum())
        return float(difference.value - below), float(difference.value + above)

    return limits


def with_folds(difference: Estimate, repeats: Sequence[pd.DataFrame]) -> Limits:
    """Widen the limits to a t interval over the folds, if these differ more than patients explain.

    That is so if Cochran's Q exceeds its degrees of freedom. The folds are treated like the studies
    of a meta-analysis with the interval of Hartung and Knapp (see Jackson et al. 2017). Further
    repeats test the same patients, so they add degrees of freedom but do not reduce the error.

    Args:
        difference: The mean difference over the repeats, with limits over patients.
        repeats: For each repeat, each fold's own `difference` and its `share` of the rows.
    """
    over_patients, repeats = difference.limits, [folds for folds in repeats if len(folds) > 1]
    assert over_patients is not None
    variance = float(np.square(difference.influence).sum())
    if not repeats or variance == 0:
        return over_patients
    degrees = sum(len(folds) - 1 for folds in repeats)
    if sum(_cochrans_q(folds, variance) for folds in repeats) <= degrees:
        return over_patients
    error = float(np.sqrt(np.mean([folds["difference"].var() / len(folds) for folds in repeats])))

    def limits(alpha: float) -> tuple[float, float]:
        ends = (*over_patients(alpha), *t_limits(difference.value, error, degrees, alpha))
        return min(ends), max(ends)

    return limits


def _cochrans_q(folds: pd.DataFrame, variance: float) -> float:
    """A fold's variance is that of the whole difference, over the fold's share of the rows."""
    values, shares = folds["difference"].to_numpy(), folds["share"].to_numpy()
    return float(shares @ np.square(values - np.average(values, weights=shares)) / variance)
