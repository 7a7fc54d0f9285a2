"""The last step of every answer: from a network's probabilities to risks.

Class weights, the loss, the head and the rule that pools slices all distort probabilities. So the
value that is reported is recalibrated on the validation set, by a logistic regression on its own
logarithm (Cox 1958; Platt 1999). With two classes this keeps the ranking, and it never changes
which class is called.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import log_softmax

_SMALLEST_PROBABILITY = 1e-7
_SLOPE_LIMITS = (0.05, 8.0)
# The standard deviation of the Gaussian prior on the log of the slope and on each intercept.
_PRIOR_DEVIATION = 1.0


@dataclass(frozen=True)
class Calibration:
    """Maps (..., classes) probabilities p to risks that are proportional to factors * p ** slope.

    With a slope of 1, this is Bayes' rule for another prevalence.

    Attributes:
        factors: One for each class. None stands for equal factors.
        slope: Above 1 it makes the probabilities more extreme, and below 1 less extreme.

    Example:
        >>> Calibration(factors=(9, 1)).risks(np.array([0.5, 0.5]))
        array([0.9, 0.1])
    """

    factors: tuple[float, ...] | None = None
    slope: float = 1.0

    def risks(self, probabilities: np.ndarray) -> np.ndarray:
        """Return the risks for a network's probabilities."""
        if self == Calibration():
            return probabilities
        return _normalised(probabilities**self.slope * np.array(self.factors or 1.0))

    def inverse(self, risks: np.ndarray) -> np.ndarray:
        """Return the network's probabilities that give these risks."""
        if self == Calibration():
            return risks
        return _normalised((risks / np.array(self.factors or 1.0)) ** (1 / self.slope))

    @classmethod
    def for_prevalence(cls, counts: np.ndarray, learnt_shares: np.ndarray) -> Self:
        """Return the correction for a head that has learnt other class shares than the data has.

        Args:
            counts: The size of each class in the training set.
            learnt_shares: How much each class counted when the head was trained.
        """
        ratios = counts / learnt_shares
        if np.allclose(ratios, ratios[0]):
            return cls()
        return cls(tuple((ratios / ratios.mean()).tolist()))

    def fitted(
        self, probabilities: np.ndarray, labels: np.ndarray, counts: np.ndarray, patients: int
    ) -> "Calibration":
        """Return the calibration that is most probable after seeing the validation set.

        The prior is centred on this calibration, so that a handful of patients cannot move it far.

        Args:
            probabilities: The network's (N, classes) probabilities for the validation set.
            labels: The (N,) true classes.
            counts: The size of each class in the training set. The rows are weighted to these
                shares, so the risks hold at the prevalence of the training set.
            patients: The number of patients behind the rows. The rows of one patient are not
                independent, so all rows together count as this many observations.
        """
        from scipy.optimize import minimize

        classes = probabilities.shape[1]
        sizes = np.bincount(labels, minlength=classes)
        if not sizes.all():
            return self
        weights = (patients * counts / counts.sum() / sizes)[labels]
        logs = np.log(probabilities.astype(float).clip(_SMALLEST_PROBABILITY))
        # As in Platt's method, the targets are softened, so that a set without errors does not
        # make the model certain. They move towards the prevalence, which keeps the mean risk.
        softening = classes / (patients + classes)
        truth = (1 - softening) * np.eye(classes)[labels] + softening * counts / counts.sum()
        prior = np.log([self.slope, *(self.factors or [1.0] * classes)])

        def loss_and_gradient(parameters: np.ndarray) -> tuple[float, np.ndarray]:
            slope, shift = np.exp(parameters[0]), (parameters - prior) / _PRIOR_DEVIATION
            log_risks = log_softmax(slope * logs + parameters[1:], axis=1)
            errors = (np.exp(log_risks) - truth) * weights[:, None]
            loss = shift @ shift / 2 - weights @ (log_risks * truth).sum(1)
            gradient = np.array([slope * (errors * logs).sum(), *errors.sum(0)])
            return float(loss), gradient + shift / _PRIOR_DEVIATION

        bounds = [np.log(_SLOPE_LIMITS), *[(None, None)] * classes]
        solution = np.exp(minimize(loss_and_gradient, prior, jac=True, bounds=bounds).x)
        factors = solution[1:] / solution[1:].mean()
        return Calibration(tuple(factors.tolist()), float(solution[0]))

    @classmethod
    def mean(cls, calibrations: Sequence["Calibration"]) -> Self:
        """Return the calibration for a mean of folds."""
        slope = float(np.mean([calibration.slope for calibration in calibrations]))
        if not (classes := max(len(calibration.factors or ()) for calibration in calibrations)):
            return cls(None, slope)
        factors = [calibration.factors or (1.0,) * classes for calibration in calibrations]
        return cls(tuple(np.mean(factors, 0).tolist()), slope)


def _normalised(values: np.ndarray) -> np.ndarray:
    return np.asarray(values / values.sum(-1, keepdims=True))
