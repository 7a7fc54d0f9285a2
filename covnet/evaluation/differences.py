"""The difference between two models on the same patients, and how other patients would move it."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from covnet.evaluation.intervals import Estimate, mean_of, t_limits, weighted_sum
from covnet.evaluation.predictions import Predictions
from covnet.evaluation.proportions import Proportion, paired_difference

Trainings = Sequence[Predictions]
"""The predictions of one model, for each time that it was trained."""

_MIN_PATIENTS_FOR_NORMAL = 10  # in each class


class Difference(NamedTuple):
    """A model's metric minus the baseline's, each as the mean over its trainings.

    Attributes:
        tested: The estimate whose limits give the p-value.
        cautious: A second estimate, to whose limits the reported interval is widened.
    """

    tested: Estimate
    cautious: Estimate


def in_proportions(
    proportions: Callable[[Predictions], list[Proportion]], model: Trainings, baseline: Trainings
) -> Difference:
    """Return the difference in a metric that is a proportion, or the mean of one for each class."""
    by_class = (zip(*map(proportions, side), strict=True) for side in (model, baseline))
    estimate = mean_of(list(map(paired_difference, *by_class)))
    return Difference(estimate, estimate)


def in_auc(model: Trainings, baseline: Trainings) -> Difference:
    """Return the difference in AUC by DeLong's paired test, in Obuchowski's form for clusters.

    DeLong's interval shrinks to nothing as both AUCs approach 1. The cautious estimate, which is
    the MOVER combination of the two models' own intervals, does not.
    """
    trainings = [*model, *baseline]
    weights = [1 / len(model)] * len(model) + [-1 / len(baseline)] * len(baseline)
    inflation = min(predictions.inflation for predictions in trainings)
    cautious = weighted_sum([predictions.auc(inflation) for predictions in trainings], weights)
    if cautious.limits is None:
        return Difference(cautious, cautious)
    error = float(np.sqrt(np.square(cautious.influence).sum() * inflation))
    degrees = min(placed.degrees for placed in model[0].placements)
    has_one_row_each = len(model[0].table) == len(cautious.influence)
    if has_one_row_each and degrees + 1 >= _MIN_PATIENTS_FOR_NORMAL:
        degrees = np.inf
    if error < 1e-12:  # no patient tells how much the difference varies, so DeLong has no test
        return Difference(cautious, cautious)
    limits = partial(t_limits, cautious.value, error, degrees)
    return Difference(Estimate(cautious.value, limits, cautious.influence), cautious)
