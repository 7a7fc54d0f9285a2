"""From slice probabilities to one answer per scan."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal, get_args

import numpy as np
import pandas as pd
from scipy.special import logit, softmax

from covnet.data.labelling import labelled_scans
from covnet.inference.table import (
    DECIMALS,
    Factors,
    class_numbers,
    probability_columns,
    ranked_classes,
    reweighted,
    slice_table,
)

Aggregation = Literal["mean", "top_quarter", "max", "attention"]
Cuts = tuple[float, ...] | None
"""The probability above which the positive class is flagged, or each of more classes."""


def choose_cuts(validation: pd.DataFrame, classes: Sequence[str], specificity: float) -> Cuts:
    """Return the lowest cuts that reach a specificity, or None with too few negatives to tell."""
    cuts = []
    for name in ranked_classes(classes):
        negatives = np.sort(validation[f"p_{name}"][validation["label"] != name])
        needed = math.ceil(round(specificity * len(negatives), 9))
        if needed == len(negatives):
            return None
        cuts.append(float(negatives[needed - 1]))
    return tuple(cuts)


def _aggregate(
    probabilities: np.ndarray, attention: np.ndarray, aggregation: Aggregation
) -> np.ndarray:
    if aggregation == "attention":
        return np.asarray(softmax(attention @ np.log(probabilities.clip(10.0**-DECIMALS / 2))))
    count = len(probabilities)
    kept = {"mean": count, "top_quarter": -(-count // 4), "max": 1}[aggregation]
    if probabilities.shape[1] == 2:  # disease may show on a few slices only
        return np.asarray(probabilities[np.argsort(probabilities[:, 1])[-kept:]].mean(0))
    top = np.sort(probabilities, 0)[-kept:].mean(0)
    return np.asarray(top / top.sum())


@dataclass(frozen=True)
class Decision:
    """How a network's probabilities become risks and answers.

    A network that was trained with class weights sees every class as equally common. Slices are
    combined and classes are called on that scale. The risks that are reported, and the threshold
    and cuts that apply to them, are at the prevalence of the training set.

    Attributes:
        aggregation: How a scan's slices are combined.
        threshold: The probability above which a scan of a binary task is called positive.
        specificity: The specificity that the cuts reached on validation.
        slice_cuts: The probabilities above which a slice is flagged at that specificity.
        scan_cuts: The same for a scan.
        slice_factors: What turns the network's probabilities into a slice's risks.
        scan_factors: The same for a scan. They differ if some classes' scans have more slices.
    """

    aggregation: Aggregation = "mean"
    threshold: float = 0.5
    specificity: float = 0.9
    slice_cuts: Cuts = None
    scan_cuts: Cuts = None
    slice_factors: Factors = None
    scan_factors: Factors = None

    def __post_init__(self) -> None:
        if self.aggregation not in get_args(Aggregation) or not 0 < self.threshold < 1:
            raise ValueError(f"not a decision rule: {self}")

    def stored(self) -> dict[str, Any]:
        """Return the rule as checkpoints and `metrics.json` hold it."""
        values = {k: list(v) if isinstance(v, tuple) else v for k, v in asdict(self).items()}
        return {"pooling": values.pop("aggregation"), **values}

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> "Decision":
        """Undo `stored`."""
        values: dict[str, Any] = {
            k: tuple(v) if isinstance(v, list) else v for k, v in stored.items()
        }
        return cls(values.pop("pooling"), **values)

    @classmethod
    def at_prevalence(cls, slices: np.ndarray, scans: np.ndarray, seen: np.ndarray) -> "Decision":
        """Return the plain rule for a training set.

        Args:
            slices: The number of its slices of each class.
            scans: The same for its scans.
            seen: How much each class counted in the loss.
        """
        slice_factors, scan_factors = (_factors(own / seen) for own in (slices, scans))
        return cls(slice_factors=slice_factors, scan_factors=scan_factors).above(0.5)

    def above(self, probability: float) -> "Decision":
        """Return the rule with a threshold that is given on the network's own scale."""
        return replace(self, threshold=self._moved(probability, 1))

    def _moved(self, probability: float, power: int) -> float:
        if self.scan_factors is None or len(self.scan_factors) > 2:
            return round(probability, DECIMALS)
        both = np.array([1 - probability, probability])
        return round(float(reweighted(both, self.scan_factors, power)[1]), DECIMALS)

    @property
    def network_threshold(self) -> float:
        """The threshold on the network's own scale."""
        return self._moved(self.threshold, -1)

    def scan_table(
        self, slices: pd.DataFrame, classes: Sequence[str], *, ordered: bool = False
    ) -> pd.DataFrame:
        """Return a row per scan.

        A binary task gets a `margin`, the log-odds above the threshold, which stays comparable
        between folds that chose different rules.
        """
        scans = slices.filter(["scan", "patient", "label"])
        if "label" in scans:
            scans = labelled_scans(scans, classes, ordered=ordered)
        scans = scans.drop_duplicates("scan").reset_index(drop=True)
        members = slices.groupby("scan").indices
        risks = slices[probability_columns(classes)].to_numpy()
        probabilities = reweighted(risks, self.slice_factors, -1)
        attention = slices["attention"].to_numpy() if "attention" in slices else probabilities[:, 0]
        own = (members[scan] for scan in scans["scan"])
        combined = np.stack(
            [_aggregate(probabilities[r], attention[r], self.aggregation) for r in own]
        )
        scans["slices"] = [len(members[scan]) for scan in scans["scan"]]
        scans = slice_table(scans, combined, classes, self.scan_factors)
        if len(classes) > 2:
            return scans
        positive = scans[f"p_{classes[1]}"].to_numpy()
        margin = logit(positive.clip(1e-7, 1 - 1e-7)) - logit(self.threshold)
        predicted = np.array(classes)[(positive > self.threshold).astype(int)]
        return scans.assign(predicted=predicted, margin=margin.round(DECIMALS))

    def with_cuts(
        self, validation: pd.DataFrame, classes: Sequence[str], specificity: float, *, ordered: bool
    ) -> "Decision":
        """Add the cuts that reach a specificity on the validation set's slices and scans."""
        scans = self.scan_table(validation, classes, ordered=ordered)
        return replace(
            self,
            specificity=specificity,
            slice_cuts=choose_cuts(validation, classes, specificity),
            scan_cuts=choose_cuts(scans, classes, specificity),
        )


def _factors(ratios: np.ndarray) -> Factors:
    return tuple((ratios / ratios.mean()).tolist()) if not np.allclose(ratios, ratios[0]) else None


def choose_decision(
    validation: pd.DataFrame,
    classes: Sequence[str],
    plain: Decision = Decision(),
    *,
    ordered: bool = False,
) -> Decision:
    """Choose the rule with the best balanced accuracy over the validation set's scans.

    Validation sets are small, so the plain rule stays unless another gains more than one patient
    of the rarest class would. Ties go to the mean, then to the threshold nearest the plain one.
    """
    steps = sorted(np.arange(1, 20) / 20, key=lambda t: abs(t - 0.5))
    scores = {}
    for aggregation in get_args(Aggregation)[:-1]:  # attention is learnt, not chosen
        pooled = replace(plain, aggregation=aggregation)
        scans = pooled.scan_table(validation, classes, ordered=ordered)
        truth, called = (class_numbers(scans[c], classes) for c in ("label", "predicted"))
        for rule in map(pooled.above, map(float, steps)) if len(classes) == 2 else [pooled]:
            if len(classes) == 2:
                called = scans[f"p_{classes[1]}"].to_numpy() > rule.threshold
            scores[rule] = round(((called == truth) / np.bincount(truth)[truth]).sum(), 9)
    best = max(scores, key=scores.__getitem__)
    rarest = scans.groupby("label")["patient" if "patient" in scans else "scan"].nunique().min()
    return best if scores[best] - scores[plain] > 1 / rarest + 1e-6 else plain


def common_decision(decisions: Sequence[Decision]) -> Decision:
    """Return the rule for a mean of folds: their usual aggregation, at its mean threshold."""
    aggregation = Counter(decision.aggregation for decision in decisions).most_common(1)[0][0]
    alike = [decision for decision in decisions if decision.aggregation == aggregation]
    return Decision(
        aggregation,
        specificity=decisions[0].specificity,
        slice_cuts=_mean([decision.slice_cuts for decision in decisions]),
        scan_cuts=_mean([decision.scan_cuts for decision in alike]),
        slice_factors=_mean_factors([decision.slice_factors for decision in decisions]),
        scan_factors=_mean_factors([decision.scan_factors for decision in decisions]),
    ).above(float(np.mean([decision.network_threshold for decision in alike])))


def _mean_factors(factors: Sequence[Factors]) -> Factors:
    neutral = next(((1.0,) * len(own) for own in factors if own), None)
    return _mean([own or neutral for own in factors])


def _mean(cuts: Sequence[Cuts]) -> Cuts:
    known = [some for some in cuts if some is not None]
    return tuple(np.mean(known, 0).round(DECIMALS).tolist()) if known else None
