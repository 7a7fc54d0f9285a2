"""Whether a predictions table's probabilities mean what they say."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from covnet.evaluation.intervals import Estimate, from_counts
from covnet.inference.table import class_numbers, probability_columns

_BINS = 10
_FADE = 0.3  # in simulations, this covers calibrated and miscalibrated models alike


def _errors(table: pd.DataFrame, classes: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    """Return the (rows, classes) probabilities, and what each lacks to the truth."""
    probabilities = table[probability_columns(classes)].to_numpy(float)
    truth = np.eye(len(classes))[class_numbers(table["label"], classes)]
    return probabilities, truth - probabilities


def binned(table: pd.DataFrame, classes: Sequence[str]) -> np.ndarray:
    """Return (patients, bins, 3) sums of rows, of their probabilities and of their errors.

    The probability is the positive class's or, with more classes, the most probable one's.
    """
    probabilities, errors = _errors(table, classes)
    picked = np.arange(len(table)), 1 if len(classes) == 2 else probabilities.argmax(1)
    patient, names = pd.factorize(table["patient"])
    place = (probabilities[picked] * _BINS).astype(int).clip(max=_BINS - 1)
    sums = np.zeros((len(names), _BINS, 3))
    values = np.column_stack([np.ones(len(table)), probabilities[picked], errors[picked]])
    np.add.at(sums, (patient, place), values)
    return sums


def calibration_error(table: pd.DataFrame, classes: Sequence[str]) -> Estimate:
    """Estimate the mean gap between probability and frequency, over ten bins of equal width."""
    sums = binned(table, classes)
    # One more patient could lie in the middle of any bin, and have the class or lack it.
    middles = (np.arange(_BINS) + 0.5) / _BINS
    outcomes = [np.column_stack([middles**0, middles, truth - middles]) for truth in (0, 1)]
    possible = np.concatenate([np.eye(_BINS)[..., None] * own for own in outcomes])
    estimate = from_counts(
        sums,
        lambda s: np.abs(s[..., 2]).sum(-1) / s[..., 0].sum(-1),
        possible * len(table) / len(sums),
        "no slices",
    )
    # Noise leaves a gap in every bin, even of a perfect model, but adds little to a real gap.
    spread = np.sqrt(len(sums) * sums[..., 2].var(0)).clip(min=1e-12)
    gaps = np.abs(sums[..., 2].sum(0))
    noise = np.minimum(np.sqrt(2 / np.pi) * spread, gaps) * np.exp(-_FADE * (gaps / spread) ** 2)
    return replace(estimate, bias=float(noise.sum() / len(table)))


def brier(table: pd.DataFrame, classes: Sequence[str]) -> Estimate:
    """Estimate the mean squared error of the probabilities, halved so that it runs from 0 to 1."""
    squares = pd.Series(np.square(_errors(table, classes)[1]).sum(1) / 2, table.index)
    sums = squares.groupby(table["patient"]).agg(["sum", "count"]).to_numpy()
    possible = np.array([[0, 1], [1, 1]]) * len(table) / len(sums)
    return from_counts(sums, lambda s: s[..., 0] / s[..., 1], possible, "no slices")
