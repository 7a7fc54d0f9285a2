"""The metrics of ordered classes."""

import numpy as np

from covnet.evaluation.intervals import Estimate
from covnet.evaluation.predictions import Predictions
from covnet.evaluation.proportions import bounded_score


def _counts_and_steps(predictions: Predictions) -> tuple[np.ndarray, np.ndarray]:
    """Return each patient's confusion matrix, and how many grades each cell is off by."""
    counts = predictions.by_patient(predictions.truth[:, :, None] & predictions.called[:, None])
    grades = np.arange(len(predictions.classes))
    return counts, np.abs(grades - grades[:, None])


def weighted_kappa(predictions: Predictions) -> Estimate:
    """Return Cohen's kappa with quadratic weights."""
    counts, steps = _counts_and_steps(predictions)

    def from_0_to_1(matrix: np.ndarray) -> np.ndarray:
        rows = matrix.sum((-2, -1), keepdims=True)
        by_chance = matrix.sum(-1, keepdims=True) * matrix.sum(-2, keepdims=True) / rows
        observed, expected = ((cells * steps**2).sum((-2, -1)) for cells in (matrix, by_chance))
        return np.asarray(1 - observed / expected / 2)

    scaled = bounded_score(counts, from_0_to_1, "there is one grade only", predictions.inflation)
    return scaled.transformed(lambda score: 2 * score - 1)


def grade_error(predictions: Predictions) -> Estimate:
    """Return the mean absolute error in grades."""
    counts, steps = _counts_and_steps(predictions)

    def from_0_to_1(matrix: np.ndarray) -> np.ndarray:
        return np.asarray((matrix * steps).sum((-2, -1)) / matrix.sum((-2, -1)) / steps.max())

    scaled = bounded_score(counts, from_0_to_1, "no slices", predictions.inflation)
    return scaled.transformed(lambda score: score * float(steps.max()))
