"""The AUC and the ROC curve, over pairs of rows that the same model scored.

Each fold of a cross-validation has a model and a scale of its own, so a score of one fold says
nothing about a score of another.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import special

from covnet.evaluation.intervals import Estimate, Extreme
from covnet.inference.table import ranked_classes

# A patient who loses every pair is far less likely than one who is merely misclassified. In
# simulations, about a fifth of such a patient gives full coverage at close to DeLong's width.
_EXTREME_WEIGHT = 0.22
_PRIOR_PATIENTS = 2


class Ranking(NamedTuple):
    """Rows with their score for one class, whether they have it, their patient and their fold."""

    scores: np.ndarray
    positive: np.ndarray
    patient: np.ndarray
    fold: np.ndarray

    def by_fold(self) -> Iterator["Ranking"]:
        """Yield the folds that have rows both of the class and of the rest."""
        for fold in np.unique(self.fold):
            own = Ranking(*(values[self.fold == fold] for values in self))
            if own.positive.any() and not own.positive.all():
                yield own


def patient_numbers(table: pd.DataFrame) -> np.ndarray:
    """Number the patients by their sorted ids, so that two tables of them pair up in any order."""
    return pd.factorize(table["patient"], sort=True)[0]


def rankings(table: pd.DataFrame, classes: Sequence[str]) -> dict[str, Ranking]:
    """Return the ranking of the positive class or, with more than two, of every class."""
    patient = patient_numbers(table)
    fold = table["fold"].to_numpy() if "fold" in table else np.zeros(len(table))
    return {
        name: Ranking(
            table["margin" if "margin" in table else f"p_{name}"].to_numpy(),
            (table["label"] == name).to_numpy(),
            patient,
            fold,
        )
        for name in ranked_classes(classes)
    }


def _beaten(scores: np.ndarray, among: np.ndarray) -> np.ndarray:
    """Count, for each of the scores `among`, the other scores below it. A tie counts half."""
    others, own = np.sort(scores[~among]), scores[among]
    return np.asarray((others.searchsorted(own) + others.searchsorted(own, "right")) / 2)


def _pairs(ranking: Ranking) -> tuple[np.ndarray, np.ndarray]:
    """Return the (patients, 3) pairs that each patient has won, and those that they are in.

    The columns count their pairs as the positive row, as the negative row, and as both.
    """
    count = ranking.patient.max() + 1
    won, played = np.zeros((2, count, 3))
    for scores, positive, patient, _ in ranking.by_fold():
        ill, well = (np.bincount(patient[own], minlength=count) for own in (positive, ~positive))
        played += np.column_stack([ill * well.sum(), well * ill.sum(), ill * well])
        won[:, 0] += np.bincount(patient[positive], _beaten(scores, positive), count)
        won[:, 1] += np.bincount(patient[~positive], _beaten(-scores, ~positive), count)
        for mixed in np.flatnonzero(ill * well):
            won[mixed, 2] += _beaten(scores[patient == mixed], positive[patient == mixed]).sum()
    return won, played


def _alikeness(ranking: Ranking, seen: float) -> float:
    """Return how far a patient's mean rank strays within their class, relative to a single row's.

    It is 1 where a patient's rows rank alike, which is assumed until enough patients were `seen`.
    """
    rows = pd.DataFrame(ranking._asdict())
    ranks = rows.groupby(["fold", "positive"])["scores"].rank(pct=True)
    ranks -= ranks.groupby([rows["fold"], rows["positive"]]).transform("mean")
    means = ranks.groupby([rows["patient"], rows["positive"]]).transform("mean")
    share = means.var() / ranks.var() if ranks.var() > 0 else 1.0
    return float(np.sqrt((seen * share + _PRIOR_PATIENTS) / (seen + _PRIOR_PATIENTS)))


def auc(table: pd.DataFrame, classes: Sequence[str], reason: str) -> Estimate:
    """Estimate the AUC or, with more than two classes, the mean of each against the rest."""
    each = list(rankings(table, classes).values())
    won, played = np.stack([_pairs(own) for own in each], 1)
    wins, pairs, own_share = won[..., :1].sum(1), played[..., :1].sum(1), np.array([1, 1, -1])
    with np.errstate(divide="ignore", invalid="ignore"):
        areas = (wins / pairs)[:, 0]
        left_out = ((wins - won @ own_share) / (pairs - played @ own_share)).mean(0)
    sides = np.count_nonzero(played[..., :2], axis=1)  # the positive and the negative patients
    alike = np.array([_alikeness(own, seen) for own, seen in zip(each, sides.min(1), strict=True)])
    # A further patient is positive in the ranking of their own class, and negative in the others.
    is_own = np.eye(len(classes), dtype=bool)[:, -len(areas) :]
    # In a fold with one rival, to lose every pair is no rarer than to be misclassified.
    weight = max(_EXTREME_WEIGHT, min(len(np.unique(each[0].fold)) / max(sides.min(), 1), 1))
    shares = weight / (np.where(is_own, *sides.T) + weight)
    degrees = max(len(left_out) - 1, 1)
    variance = (
        degrees * left_out.var() * (special.stdtrit(degrees, 0.975) / special.ndtri(0.975)) ** 2
    )

    def extreme(end: float) -> Extreme:
        shifts = (shares * alike * (end - areas)).mean(1)
        kind = np.abs(shifts).argmax()
        rest = 1 - shares[kind].mean()
        further = rest * shifts[kind] ** 2 / weight
        # Patients who were seen to rank badly already stand for those who were not.
        spread = np.hypot(rest**2 * variance, further)
        return Extreme(float(areas.mean() + shifts[kind]), float(spread))

    return Estimate(float(areas.mean()), left_out, extreme(0), extreme(1), reason)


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
        for curve, pairs, own in zip(curves, total, weights, strict=True):
            hits, alarms = (
                np.append(0, (own[patient] * among)[order].cumsum()[last_of_ties])
                for among in (positive, ~positive)
            )
            curve += np.interp(false_alarms, alarms / alarms[-1], hits) * alarms[-1]
            pairs += hits[-1] * alarms[-1]
    return curves / total
