"""Predictions of correlated slices, whose true figures are known."""

import numpy as np
import pandas as pd
from scipy import special

from covnet.inference.table import slice_table

BINARY = ["clear", "ill"]


def cohort(rng, patients, depth=12):
    patient = np.repeat(np.arange(patients), rng.integers(1, 2 * depth, patients))
    return pd.DataFrame(
        {"patient": patient, "scan": patient, "label": np.array(BINARY)[patient % 2]}
    )


def noise(rng, rows):
    """Of unit variance, half of it shared by a patient's slices."""
    shared = rng.normal(size=rows["patient"].nunique())[rows["patient"]]
    return (shared + rng.normal(size=len(rows))) / np.sqrt(2)


def predicted(rows, errors, shift=1.0):
    positive = special.expit(errors + shift * (2 * (rows["patient"].to_numpy() % 2) - 1))
    return slice_table(rows, np.column_stack([1 - positive, positive]), BINARY)


def simulated(rng, patients, shift=1.0, depth=12):
    rows = cohort(rng, patients, depth)
    return predicted(rows, noise(rng, rows), shift)


def rivals(rng, patients, shifts, seeds=1, seed_spread=0.0):
    """Models that find the same slices hard, each with errors of its own too."""
    rows = cohort(rng, patients)
    hard = noise(rng, rows)
    return {
        f"model {number}": [
            predicted(rows, 0.8 * hard + 0.6 * own, shift + seed_spread * rng.normal())
            for _ in range(seeds)
        ]
        for number, shift in enumerate(shifts)
        for own in [noise(rng, rows)]
    }
