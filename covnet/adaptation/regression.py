"""Fitting a correction: a logistic regression with the earlier model as its prior."""

import numpy as np
import torch
from scipy.optimize import minimize
from scipy.special import log_softmax

from covnet.models.correction import Correction

# The two penalties were chosen on two thirds of the patients of docs/results/adaptation.md.
_WEIGHT_PENALTY, _SLOPE_PENALTY = 0.04, 2.0


def fit_correction(
    logits: np.ndarray,
    features: np.ndarray,
    labels: np.ndarray,
    weights: np.ndarray,
    *,
    calibration_slope: float,
    only_intercepts: bool,
) -> Correction:
    """Return the correction with the least penalised cross-entropy.

    The new log-odds are `a z + W x + b`. Here `z` is the calibrated logits, and `x` is the
    features, centred and divided by one number so that their variances sum to 1. The penalty is
    `0.04 |W|² + 2 (a - 1)²`, so the model stays as it is unless the rows speak against that.

    Args:
        logits: (N, classes), a head's output.
        features: (N, D), its input.
        labels: (N,) class numbers.
        weights: (N,) how much each row counts. A patient should count about 1.
        calibration_slope: The factor that turns the head's logits into calibrated ones.
        only_intercepts: Keep `a` at 1 and `W` at 0.
    """
    classes, correction = logits.shape[1], Correction(features.shape[1], logits.shape[1])
    features = features[:, : 0 if only_intercepts else None]
    shares = (weights / weights.sum()).astype(np.float32)
    centred = features - (mean := shares @ features)
    spread = float(np.sqrt(np.einsum("n,nd,nd->", shares, centred, centred))) or 1.0
    calibrated, truth = calibration_slope * logits.astype(float), np.eye(classes)[labels]

    def unpacked(parameters: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        coefficients = parameters[1 + classes :].reshape(-1, classes)
        return 1 + parameters[0], parameters[1 : 1 + classes], coefficients

    def loss_and_gradient(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        slope, intercepts, coefficients = unpacked(parameters)
        shifts = centred @ (coefficients / spread).astype(np.float32) + intercepts
        logs = log_softmax(slope * calibrated + shifts, axis=1)
        errors = (np.exp(logs) - truth) * weights[:, None]
        penalty = _WEIGHT_PENALTY * np.square(coefficients).sum()
        penalty += _SLOPE_PENALTY * (slope - 1) ** 2
        by_slope = (errors * calibrated).sum() + 2 * _SLOPE_PENALTY * (slope - 1)
        by_coefficients = centred.T @ errors.astype(np.float32) / spread
        by_coefficients += 2 * _WEIGHT_PENALTY * coefficients
        gradient = [[0 if only_intercepts else by_slope], errors.sum(0), by_coefficients.ravel()]
        return float(penalty - weights @ (logs * truth).sum(1)), np.concatenate(gradient)

    start = np.zeros(1 + classes + features.shape[1] * classes)
    solution = minimize(loss_and_gradient, start, jac=True, method="L-BFGS-B", tol=1e-6).x
    slope, intercepts, coefficients = unpacked(solution)
    # The correction acts on the head's own scale, and on features that are not centred.
    coefficients = coefficients / spread / calibration_slope
    correction.slope.fill_(slope)
    correction.weights[:, : len(coefficients)] = torch.from_numpy(coefficients.T)
    correction.intercepts[:] = torch.from_numpy(
        intercepts / calibration_slope - mean @ coefficients
    )
    return correction
