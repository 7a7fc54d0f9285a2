"""The AUC and the ROC curve, over pairs of rows that the same model scored.

Each fold of a cross-validation has a model and a scale of its own, so a score of one fold says
nothing about a score of another.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import optimize, special

from covnet.evaluation.intervals import (
    Estimate,
    critical_value,
    effective_size,
    influence_of,
    kish_size,
    satterthwaite,
    t_limits,
)
from covnet.evaluation.levels import LOCAL_FOLD
from covnet.inference.table import ranked_classes


class Ranking(NamedTuple):
    """Rows with their score for one class, whether they have it, their patient and their fold."""

    scores: np.ndarray
    positive: np.ndarray
    patient: np.ndarray
    fold: np.ndarray

    def by_fold(self) -> Iterator["Ranking"]:
        """Yield the folds that have rows both of the class and of the rest."""
        for fold in np.unique(self.fold):
            rows = Ranking(*(values[self.fold == fold] for values in self))
            if rows.positive.any() and not rows.positive.all():
                yield rows


def patient_numbers(table: pd.DataFrame) -> np.ndarray:
    """Number the patients by their sorted ids, so that two tables of them pair up in any order."""
    return pd.factorize(table["patient"], sort=True)[0]


def rankings(table: pd.DataFrame, classes: Sequence[str]) -> dict[str, Ranking]:
    """Return the ranking of the positive class or, with more than two, of every class."""
    patient = patient_numbers(table)
    fold = table["fold"].to_numpy() if "fold" in table else np.zeros(len(table))
    # The folds of an adaptation are ranked together, where their thresholds would move the margins.
    by_margin = "margin" in table and LOCAL_FOLD not in table
    return {
        name: Ranking(
            table["margin" if by_margin else f"p_{name}"].to_numpy(),
            (table["label"] == name).to_numpy(),
            patient,
            fold,
        )
        for name in ranked_classes(classes)
    }


def _beaten(scores: np.ndarray, among: np.ndarray) -> np.ndarray:
    """Count, for each of the scores `among`, the other scores below it. A tie counts half."""
    others, chosen = np.sort(scores[~among]), scores[among]
    return np.asarray((others.searchsorted(chosen) + others.searchsorted(chosen, "right")) / 2)


class Placements(NamedTuple):
    """What the variance of an AUC needs (DeLong et al. 1988, Obuchowski 1997).

    A row's placement is the share of the other class's rows against which it is ranked correctly.

    Attributes:
        area: The AUC, which is the mean placement.
        influence: (2, patients) each patient's influence, by their positive and negative rows.
        patients: The number of patients with positive rows, and with negative ones.
        degrees: The degrees of freedom of the variance, from the class with fewer patients.
        sizes: The effective number of positive rows, and of negative ones.
    """

    area: float
    influence: np.ndarray
    patients: tuple[int, ...]
    degrees: float
    sizes: tuple[float, ...]


def placements(ranking: Ranking) -> Placements | None:
    """Return the placements, or None if no fold has a pair to rank."""
    won, pairs = np.zeros((2, len(ranking.scores)))
    for fold in np.unique(ranking.fold):
        rows = np.flatnonzero(ranking.fold == fold)
        scores, positive = ranking.scores[rows], ranking.positive[rows]
        won[rows[positive]] = _beaten(scores, positive)
        won[rows[~positive]] = _beaten(-scores, ~positive)
        pairs[rows] = np.where(positive, np.sum(~positive), np.sum(positive))
    if not pairs.any():
        return None
    area = float(won.sum() / pairs.sum())
    residuals, influences, patients, degrees, sizes = won - area * pairs, [], [], [], []
    for side in (ranking.positive, ~ranking.positive):
        patient_residuals, patient_pairs, patient_rows = (
            np.bincount(ranking.patient, values * side) for values in (residuals, pairs, pairs > 0)
        )
        influences.append(influence := influence_of(patient_residuals, patient_pairs))
        patients.append(int(np.count_nonzero(patient_rows)))
        row_variance = (
            np.square(residuals[side]).sum() * patient_rows.sum() / pairs[side].sum() ** 2
        )
        degrees.append(max(kish_size(patient_rows) - 1, 1))
        of_design_effect = satterthwaite(influence[patient_rows > 0])
        sizes.append(effective_size(influence, patient_rows, row_variance, of_design_effect))
    return Placements(area, np.stack(influences), tuple(patients), min(degrees), tuple(sizes))


def auc(placed: Placements, inflation: float = 1.0) -> Estimate:
    """Return the AUC, with the wider of two published limits on each side.

    DeLong's interval follows the data, and is too narrow if a small sample happens to be well
    separated. Newcombe's does not, and is too narrow if one class's scores spread more.
    """
    if min(placed.patients) < 2:
        return Estimate(placed.area)
    influence, degrees = placed.influence.sum(0), placed.degrees
    variance = float(np.square(influence).sum()) * inflation
    positives, negatives = (size / inflation for size in placed.sizes)

    def limits(alpha: float) -> tuple[float, float]:
        ends = (
            *delong_logit(placed.area, variance, degrees, alpha),
            *newcombe(placed.area, positives, negatives, alpha),
        )
        return min(ends), max(ends)

    return Estimate(placed.area, limits, influence)


def delong_logit(area: float, variance: float, degrees: float, alpha: float) -> tuple[float, float]:
    """Return the t interval of `logit(area)`, transformed back."""
    if not 0 < area < 1:
        return area, area
    error = np.sqrt(variance) / (area * (1 - area))
    low, high = special.expit(t_limits(special.logit(area), error, degrees, alpha))
    return float(low), float(high)


def newcombe(area: float, positives: float, negatives: float, alpha: float) -> tuple[float, float]:
    """Return the score interval of Newcombe (2006, method 5).

    >>> np.round(newcombe(1.0, 10, 10, 0.05), 3).tolist()
    [0.8, 1.0]
    """
    rest = max((positives + negatives) / 2 - 1, 0)

    def lower_limit(estimate: float) -> float:
        def excess(theta: float) -> float:
            shape = 1 + rest * (1 - theta) / (2 - theta) + rest * theta / (1 + theta)
            variance = theta * (1 - theta) * shape / (positives * negatives)
            return float(estimate - theta - critical_value(alpha) * np.sqrt(variance))

        # An estimate of 1 is a root itself, and must be passed over.
        end = min(estimate, 1 - 1e-12)
        return float(optimize.brentq(excess, 0, end)) if estimate > 0 > excess(end) else estimate

    return lower_limit(area), 1 - lower_limit(1 - area)


def roc(ranking: Ranking, false_alarms: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the sensitivities at some false-alarm rates, as the mean over the folds' own curves.

    Each fold counts by its pairs, so the area under the result is the AUC.

    Args:
        ranking: The rows.
        false_alarms: (points,) the rates.
        weights: (curves, patients) how much each patient counts, for each curve to return.
    """
    curves, total = np.zeros((len(weights), len(false_alarms))), np.zeros((len(weights), 1))
    for scores, positive, patient, _ in ranking.by_fold():
        order = np.argsort(-scores, kind="stable")
        last_of_ties = np.append(np.diff(scores[order]) != 0, True)
        for curve, pairs, weight in zip(curves, total, weights, strict=True):
            hits, alarms = (
                np.append(0, (weight[patient] * among)[order].cumsum()[last_of_ties])
                for among in (positive, ~positive)
            )
            curve += np.interp(false_alarms, alarms / alarms[-1], hits) * alarms[-1]
            pairs += hits[-1] * alarms[-1]
    return curves / total
