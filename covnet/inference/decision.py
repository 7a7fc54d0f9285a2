"""From slice probabilities to one answer per scan."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal, get_args

import numpy as np
import pandas as pd
from scipy.special import logit, softmax

from covnet.inference.table import (
    DECIMALS,
    class_numbers,
    probability_columns,
    ranked_classes,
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
    """What validation settles about a model's answers.

    Attributes:
        aggregation: How a scan's slices are combined.
        threshold: The probability above which a scan of a binary task is called positive.
        specificity: The specificity that the cuts reached on validation.
        slice_cuts: The probabilities above which a slice is flagged at that specificity.
        scan_cuts: The same for a scan.
    """

    aggregation: Aggregation = "mean"
    threshold: float = 0.5
    specificity: float = 0.9
    slice_cuts: Cuts = None
    scan_cuts: Cuts = None

    def __post_init__(self) -> None:
        if self.aggregation not in get_args(Aggregation) or not 0 < self.threshold < 1:
            raise ValueError(f"not a decision rule: {self}")

    def stored(self) -> dict[str, Any]:
        """Return the rule as checkpoints and `metrics.json` hold it."""
        values = asdict(self)
        return {"pooling": values.pop("aggregation"), **values}

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> "Decision":
        """Undo `stored`."""
        values = dict(stored)
        return cls(values.pop("pooling"), **values)

    def scan_table(self, slices: pd.DataFrame, classes: Sequence[str]) -> pd.DataFrame:
        """Return a row per scan.

        A binary task gets a `margin`, the log-odds above the threshold, which stays comparable
        between folds that chose different rules.
        """
        known = [column for column in ("scan", "patient", "label") if column in slices]
        scans = slices[known].drop_duplicates("scan").reset_index(drop=True)
        if "label" in scans:  # where slices have labels of their own, one positive slice decides
            numbers = pd.Series(class_numbers(slices["label"], classes), slices["scan"])
            scans["label"] = np.array(classes)[numbers.groupby(level=0).max()[scans["scan"]]]
        members = slices.groupby("scan").indices
        probabilities = slices[probability_columns(classes)].to_numpy()
        attention = slices["attention"].to_numpy() if "attention" in slices else probabilities[:, 0]
        own = (members[scan] for scan in scans["scan"])
        combined = np.stack(
            [_aggregate(probabilities[r], attention[r], self.aggregation) for r in own]
        )
        scans = slice_table(
            scans.assign(slices=[len(members[s]) for s in scans["scan"]]), combined, classes
        )
        if len(classes) > 2:
            return scans
        positive = scans[f"p_{classes[1]}"].to_numpy()
        margin = logit(positive.clip(1e-7, 1 - 1e-7)) - logit(self.threshold)
        predicted = np.array(classes)[(positive > self.threshold).astype(int)]
        return scans.assign(predicted=predicted, margin=margin.round(DECIMALS))

    def with_cuts(
        self, validation: pd.DataFrame, classes: Sequence[str], specificity: float
    ) -> "Decision":
        """Add the cuts that reach a specificity on the validation set's slices and scans."""
        return replace(
            self,
            specificity=specificity,
            slice_cuts=choose_cuts(validation, classes, specificity),
            scan_cuts=choose_cuts(self.scan_table(validation, classes), classes, specificity),
        )


def choose_decision(validation: pd.DataFrame, classes: Sequence[str]) -> Decision:
    """Choose the rule with the best balanced accuracy over the validation set's scans.

    Validation sets are small, so the mean at 0.5 stays unless another rule gains more than one
    scan of the rarest class would. Ties go to the mean, then to the threshold nearest 0.5.
    """
    thresholds = sorted(np.arange(1, 20) / 20, key=lambda t: abs(t - 0.5))
    scores = {}
    for aggregation in get_args(Aggregation)[:-1]:  # attention is learnt, not chosen
        scans = Decision(aggregation).scan_table(validation, classes)
        truth = class_numbers(scans["label"], classes)
        sizes = np.bincount(truth)
        for threshold in thresholds if len(classes) == 2 else [0.5]:
            called = class_numbers(scans["predicted"], classes)
            if len(classes) == 2:
                called = scans[f"p_{classes[1]}"].to_numpy() > threshold
            scores[Decision(aggregation, float(threshold))] = round(
                ((called == truth) / sizes[truth]).sum(), 9
            )
    best = max(scores, key=scores.__getitem__)
    gains = scores[best] - scores[Decision()] > 1 / sizes[truth].min() + 1e-6
    return best if gains else Decision()


def common_decision(decisions: Sequence[Decision]) -> Decision:
    """Return the rule for a mean of folds: their usual aggregation, at its mean threshold."""
    aggregation = Counter(decision.aggregation for decision in decisions).most_common(1)[0][0]
    alike = [decision for decision in decisions if decision.aggregation == aggregation]
    return Decision(
        aggregation,
        round(float(np.mean([decision.threshold for decision in alike])), DECIMALS),
        decisions[0].specificity,
        _mean_cuts([decision.slice_cuts for decision in decisions]),
        _mean_cuts([decision.scan_cuts for decision in alike]),
    )


def _mean_cuts(cuts: Sequence[Cuts]) -> Cuts:
    known = [some for some in cuts if some is not None]
    return tuple(np.mean(known, 0).round(DECIMALS).tolist()) if known else None
