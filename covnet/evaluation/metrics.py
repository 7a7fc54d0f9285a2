"""The table of classification metrics, which validation, reports and comparisons all read.

To add a metric, write a function from `Predictions` to an `Estimate`, and give it a row in
`METRICS`. With two classes, the last is the positive one. With more, the AUC, sensitivity,
specificity, PPV, NPV and F1 are means over the classes, each against the rest.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pandas as pd

from covnet.evaluation import calibration, differences, grades
from covnet.evaluation.differences import Difference, Trainings
from covnet.evaluation.intervals import Estimate, mean_of, weighted_sum
from covnet.evaluation.predictions import Predictions
from covnet.evaluation.proportions import Interval, Proportion, clopper_pearson, wilson

Proportions = Callable[[Predictions], list[Proportion]]
"""Gives the proportions of which a metric is the mean."""


@dataclass(frozen=True)
class Definition:
    """One row of the table.

    Attributes:
        title: The metric's name as people write it.
        estimate: Computes it, with its confidence limits.
        difference: Compares two models on it. Without this, `compare` does not offer the metric.
        applies: Whether some predictions have this metric at all.
        is_headline: Whether summaries and reports show it first.
        in_validation: Whether training logs it after each epoch.
        higher_is_better: Its direction, or None if its best value lies in the middle.
    """

    title: str
    estimate: Callable[[Predictions], Estimate]
    difference: Callable[[Trainings, Trainings], Difference] | None = None
    applies: Callable[[Predictions], bool] = lambda _: True
    is_headline: bool = False
    in_validation: bool = False
    higher_is_better: bool | None = True


def _accuracy(predictions: Predictions) -> list[Proportion]:
    is_right = (predictions.truth & predictions.called).any(1)
    return [predictions.proportion(is_right, np.ones_like(is_right))]


def _recalls(predictions: Predictions) -> list[Proportion]:
    return [
        predictions.proportion(predictions.called[:, k], predictions.truth[:, k])
        for k in range(len(predictions.classes))
    ]


def _sensitivity(predictions: Predictions) -> list[Proportion]:
    return [
        predictions.proportion(predictions.called[:, k], predictions.truth[:, k])
        for k in predictions.ranked
    ]


def _specificity(predictions: Predictions) -> list[Proportion]:
    return [
        predictions.proportion(~predictions.called[:, k], ~predictions.truth[:, k])
        for k in predictions.ranked
    ]


def _ppv(predictions: Predictions) -> list[Proportion]:
    reason = "a class was never predicted"
    return [
        predictions.proportion(predictions.truth[:, k], predictions.called[:, k], reason)
        for k in predictions.ranked
    ]


def _npv(predictions: Predictions) -> list[Proportion]:
    reason = "one class was always predicted"
    return [
        predictions.proportion(~predictions.truth[:, k], ~predictions.called[:, k], reason)
        for k in predictions.ranked
    ]


def _mean(
    proportions: Proportions, predictions: Predictions, interval: Interval = clopper_pearson
) -> Estimate:
    return mean_of([proportion.estimate(interval) for proportion in proportions(predictions)])


def _f1(predictions: Predictions) -> Estimate:
    """F1 is `2 J / (1 + J)`, where the Jaccard index `J = TP / (TP + FP + FN)` is a proportion."""
    both, either = predictions.truth & predictions.called, predictions.truth | predictions.called
    jaccard = (
        predictions.proportion(both[:, k], either[:, k]).estimate() for k in predictions.ranked
    )
    return mean_of([index.transformed(lambda j: 2 * j / (1 + j)) for index in jaccard])


def _youden(predictions: Predictions) -> Estimate:
    rates = [_mean(_sensitivity, predictions), _mean(_specificity, predictions)]
    return weighted_sum(rates, [1, 1]).transformed(lambda total: total - 1)


def _at_cuts(predictions: Predictions, *, positive: bool) -> Estimate:
    """Return the sensitivity, or else the specificity, at the thresholds from validation."""
    if predictions.cuts is None or any(cuts is None for cuts in predictions.cuts):
        return Estimate.undefined("too few negatives in validation")
    flagged, truth = (
        predictions.risks[:, predictions.ranked] > np.array(predictions.cuts),
        predictions.truth[:, predictions.ranked],
    )
    pairs = zip((flagged == positive).T, (truth == positive).T, strict=True)
    return mean_of([predictions.proportion(hit, among).estimate() for hit, among in pairs])


def _comparable(title: str, proportions: Proportions) -> Definition:
    difference = partial(differences.in_proportions, proportions)
    return Definition(title, partial(_mean, proportions), difference)


METRICS = {
    "auc": Definition(
        "AUC",
        lambda predictions: predictions.auc(predictions.inflation),
        differences.in_auc,
        is_headline=True,
        in_validation=True,
    ),
    "accuracy": replace(_comparable("accuracy", _accuracy), is_headline=True, in_validation=True),
    "balanced_accuracy": replace(_comparable("balanced accuracy", _recalls), in_validation=True),
    "sensitivity": replace(_comparable("sensitivity", _sensitivity), is_headline=True),
    "specificity": replace(_comparable("specificity", _specificity), is_headline=True),
    # Clopper-Pearson's interval would be too wide here if a study fixes its classes' sizes.
    "ppv": Definition("PPV", partial(_mean, _ppv, interval=wilson)),
    "npv": Definition("NPV", partial(_mean, _npv, interval=wilson)),
    "f1": Definition("F1", _f1),
    "youden": Definition("Youden's index", _youden),
    "error_rate": Definition(
        "error rate",
        lambda predictions: _mean(_accuracy, predictions).transformed(
            lambda accuracy: 1 - accuracy
        ),
        higher_is_better=False,
    ),
    "brier": Definition("Brier score", calibration.brier, higher_is_better=False),
    "calibration_error": Definition(
        "calibration error", calibration.calibration_error, higher_is_better=False
    ),
    "calibration_slope": Definition(
        "calibration slope", calibration.calibration_slope, higher_is_better=None
    ),
    "calibration_intercept": Definition(
        "calibration intercept", calibration.calibration_intercept, higher_is_better=None
    ),
    "weighted_kappa": Definition(
        "weighted kappa",
        grades.weighted_kappa,
        applies=lambda predictions: predictions.ordered,
        is_headline=True,
    ),
    "grade_error": Definition(
        "mean grade error",
        grades.grade_error,
        applies=lambda predictions: predictions.ordered,
        is_headline=True,
        higher_is_better=False,
    ),
    "sensitivity_at_fixed_specificity": Definition(
        "sensitivity at fixed specificity",
        partial(_at_cuts, positive=True),
        applies=lambda predictions: predictions.cuts is not None,
    ),
    "specificity_reached": Definition(
        "specificity reached",
        partial(_at_cuts, positive=False),
        applies=lambda predictions: predictions.cuts is not None,
    ),
}
"""Every metric, under its name in `metrics.json`, in the order in which reports show them."""

HEADLINE_METRICS = tuple(name for name, row in METRICS.items() if row.is_headline)
VALIDATION_METRICS = tuple(name for name, row in METRICS.items() if row.in_validation)
COMPARABLE_METRICS = tuple(name for name, row in METRICS.items() if row.difference)


def confusions(table: pd.DataFrame, classes: Sequence[str]) -> np.ndarray:
    """Return a (patients, true, predicted) array of counts."""
    predictions = Predictions(table, classes)
    return predictions.by_patient(predictions.truth[:, :, None] & predictions.called[:, None])
