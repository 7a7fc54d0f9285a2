"""Whether the probabilities mean what they say."""

from functools import partial

import numpy as np
from scipy import optimize, special

from covnet.evaluation.intervals import Estimate, kish_size, mean_of, t_limits
from covnet.evaluation.predictions import Predictions
from covnet.evaluation.proportions import bounded_score
from covnet.inference.table import DECIMALS

_BINS = 10
_SMALLEST_RISK = 10.0**-DECIMALS / 2  # a stored probability of 0 is rounded, and has no logit


def binned(predictions: Predictions) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the rows, the mean probability and the observed frequency of each bin that has rows.

    The probability is the positive class's or, with more classes, the most probable one's.
    """
    risks = predictions.risks
    picked = np.arange(len(risks)), 1 if len(predictions.classes) == 2 else risks.argmax(1)
    bins = (risks[picked] * _BINS).astype(int).clip(max=_BINS - 1)
    rows = np.bincount(bins)
    expected, observed = (np.bincount(bins, v[picked]) for v in (risks, predictions.truth))
    return rows[rows > 0], expected[rows > 0] / rows[rows > 0], observed[rows > 0] / rows[rows > 0]


def calibration_error(predictions: Predictions) -> Estimate:
    """Return the mean gap between probability and frequency, over ten bins of equal width."""
    rows, expected, observed = binned(predictions)
    gap = float(np.average(np.abs(expected - observed), weights=rows))
    return Estimate(gap, reason="no interval, as noise biases it upwards")


def brier(predictions: Predictions) -> Estimate:
    """Return the mean squared error of the positive class, or its sum over three or more."""
    halves = np.square(predictions.truth - predictions.risks).sum(1) / 2
    sums = predictions.by_patient(np.column_stack([halves, np.ones(len(halves))]))
    half = bounded_score(sums, lambda s: s[..., 0] / s[..., 1], "no slices", predictions.inflation)
    return half if len(predictions.classes) == 2 else half.transformed(lambda score: 2 * score)


def calibration_intercept(predictions: Predictions) -> Estimate:
    """Return `a` in `logit P(class) = a + logit(risk)`. It is below 0 if the risks are too high."""
    return mean_of([_intercept(predictions, number) for number in predictions.ranked])


def calibration_slope(predictions: Predictions) -> Estimate:
    """Return `b` in `logit P(class) = a + b logit(risk)`. It is below 1 if they are too extreme."""
    return mean_of([_slope(predictions, number) for number in predictions.ranked])


def _logits(predictions: Predictions, number: int) -> np.ndarray:
    risks = predictions.risks[:, number].clip(_SMALLEST_RISK, 1 - _SMALLEST_RISK)
    return np.asarray(special.logit(risks))


def _intercept(predictions: Predictions, number: int) -> Estimate:
    logits, truth = _logits(predictions, number), predictions.truth[:, number]
    if truth.all() or not truth.any():
        return Estimate.undefined(predictions.no_class)
    shift = optimize.brentq(lambda a: special.expit(a + logits).mean() - truth.mean(), -50, 50)
    fitted = special.expit(shift + logits)
    return _wald(float(shift), np.ones((len(logits), 1)), fitted, truth, predictions)


def _slope(predictions: Predictions, number: int) -> Estimate:
    logits, truth = _logits(predictions, number), predictions.truth[:, number]
    if truth.all() or not truth.any():
        return Estimate.undefined(predictions.no_class)
    if logits[truth].min() >= logits[~truth].max() or logits[truth].max() <= logits[~truth].min():
        name = predictions.classes[number]
        return Estimate.undefined(f"the risks of {name} and of the rest do not overlap")
    # The solver needs logits of unit spread. The slope is scaled back at the end.
    spread = float(logits.std())
    design = np.column_stack([np.ones(len(logits)), (logits - logits.mean()) / spread])

    def loss(weights: np.ndarray) -> tuple[float, np.ndarray]:
        scores = design @ weights
        gradient = design.T @ (special.expit(scores) - truth)
        return float(np.logaddexp(0, scores).sum() - scores[truth].sum()), gradient

    weights = optimize.minimize(
        loss,
        np.zeros(2),
        jac=True,
        hess=lambda weights: _information(design, special.expit(design @ weights)),
        method="trust-exact",
    ).x
    fitted = special.expit(design @ weights)
    return _wald(float(weights[1]) / spread, design * [1, spread], fitted, truth, predictions)


def _information(design: np.ndarray, fitted: np.ndarray) -> np.ndarray:
    return np.asarray((design.T * fitted * (1 - fitted)) @ design)


def _wald(
    value: float,
    design: np.ndarray,
    fitted: np.ndarray,
    truth: np.ndarray,
    predictions: Predictions,
) -> Estimate:
    """Give a logistic regression's last coefficient its Wald limits.

    The variance is the sandwich estimate over patients, with the small-sample correction of Mancl
    and DeRouen (2001). It is a sum of one square for each patient. Satterthwaite's (1946) formula
    gives its degrees of freedom, which are few if a few patients make up most of it.
    """
    patients = min(len(np.unique(predictions.patient[side])) for side in (truth, ~truth))
    if patients < 2:
        return Estimate(value)
    row_information = (fitted * (1 - fitted))[:, None, None] * design[:, :, None] * design[:, None]
    information = predictions.by_patient(row_information)
    scores = predictions.by_patient((truth - fitted)[:, None] * design)
    # This is how far one Newton step moves the coefficients when a patient is left out.
    influence = (np.linalg.pinv(information.sum(0) - information) @ scores[..., None])[:, -1, 0]
    error = float(np.sqrt(np.square(influence).sum() * predictions.inflation))
    degrees = min(patients - 1, kish_size(np.square(influence))) if error else 1
    return Estimate(value, partial(t_limits, value, error, degrees), influence)
