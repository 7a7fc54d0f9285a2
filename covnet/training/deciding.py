"""What the validation set decides: the pooling of slices, the threshold and the calibration."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from covnet.data.labelling import class_sizes, is_inferred
from covnet.inference.calibration import Calibration
from covnet.inference.decision import Aggregation, Cuts, Decision
from covnet.inference.table import (
    class_numbers,
    probability_columns,
    ranked_classes,
    slice_table,
)

_CHOICES: tuple[Aggregation, ...] = ("mean", "top_quarter", "max")


class DecisionFitter:
    """Makes the `Decision` of a network from its answers on the validation set.

    Args:
        training: The rows of the training set, whose prevalence the risks are for.
        classes: The class names.
        learnt_shares: How much each class counted when the head was trained.
        specificity: The specificity that the cuts must reach.
        ordered: Whether the classes are grades.
        chooses_rule: Whether validation may choose the pooling and the threshold.
        earlier: The decision of a model that is adapted. Calibration starts from its slopes.

    Attributes:
        prior: The rule before any validation: the mean of the slices, corrected for prevalence.
    """

    def __init__(
        self,
        training: pd.DataFrame,
        classes: Sequence[str],
        learnt_shares: np.ndarray,
        specificity: float = 0.9,
        *,
        ordered: bool = False,
        chooses_rule: bool = True,
        earlier: Decision | None = None,
    ) -> None:
        self.classes, self.specificity = classes, specificity
        self.ordered, self.chooses_rule = ordered, chooses_rule
        sizes = class_sizes(training, classes, ordered=ordered).clip(lower=1)
        self._sizes = {str(unit): counts.to_numpy() for unit, counts in sizes.items()}
        earlier = earlier or Decision()

        def prior(unit: str, slope: float) -> Calibration:
            counts = self._sizes.get(unit, self._sizes["scans"])
            return replace(Calibration.for_prevalence(counts, learnt_shares), slope=slope)

        self.prior = Decision(
            slices=prior("slices", earlier.slices.slope), scans=prior("scans", earlier.scans.slope)
        ).above(0.5)
        self._patient_prior = prior("patients", earlier.scans.slope)

    def fit(self, validation: pd.DataFrame) -> Decision:
        """Return the decision for a slice table of the network's own, uncalibrated answers."""
        rule = Decision("attention" if "attention" in validation else "mean")
        if self.chooses_rule and rule.aggregation != "attention":
            rule = choose_rule(validation, self.classes, ordered=self.ordered)
        return self.calibrated(rule, validation)

    def calibrated(self, rule: Decision, validation: pd.DataFrame) -> Decision:
        """Add calibrations and cuts to a pooling and a threshold on the network's own scale."""
        scans = rule.scan_table(validation, self.classes, ordered=self.ordered)
        decision = replace(
            rule,
            specificity=self.specificity,
            slices=self._calibration(self.prior.slices, validation, "slices"),
            scans=self._calibration(self.prior.scans, scans, "scans"),
            patients=self._patient_calibration(scans),
        ).above(rule.threshold)
        probabilities = validation[probability_columns(self.classes)].to_numpy()
        slices = slice_table(validation, probabilities, self.classes, decision.slices)
        scans = decision.scan_table(slices, self.classes, ordered=self.ordered)
        return replace(
            decision,
            slice_cuts=choose_cuts(slices, self.classes, self.specificity),
            scan_cuts=choose_cuts(scans, self.classes, self.specificity),
        )

    def _calibration(self, prior: Calibration, table: pd.DataFrame, unit: str) -> Calibration:
        return prior.fitted(
            table[probability_columns(self.classes)].to_numpy(),
            class_numbers(table["label"], self.classes),
            self._sizes[unit],
            table["patient"].nunique(),
        )

    def _patient_calibration(self, scans: pd.DataFrame) -> Calibration | None:
        """Calibrate the highest of each patient's scans, if any patient has several."""
        if (
            len(self.classes) > 2
            or "patients" not in self._sizes
            or is_inferred(scans["patient"]).any()
            or scans["patient"].is_unique
        ):
            return None
        negative, positive = self.classes
        is_positive = scans["label"].eq(positive).groupby(scans["patient"]).transform("any")
        scans = scans.assign(label=np.where(is_positive, positive, negative))
        highest = scans.sort_values(f"p_{positive}").drop_duplicates("patient", keep="last")
        return self._calibration(self._patient_prior, highest, "patients")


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


def choose_rule(
    validation: pd.DataFrame,
    classes: Sequence[str],
    *,
    ordered: bool = False,
    usual: Decision | None = None,
) -> Decision:
    """Choose the pooling and threshold with the best balanced accuracy over the validation scans.

    Validation sets are small, so the usual rule stays unless another gains more than one patient
    of the rarest class would. Ties go to the mean, and then to the nearest threshold.

    Args:
        validation: A slice table of the network's own answers.
        classes: The class names.
        ordered: Whether the classes are grades.
        usual: A rule whose pooling is kept. By default the mean above 0.5, and any pooling may win.
    """
    aggregations = _CHOICES if usual is None else (usual.aggregation,)
    usual = usual or Decision()
    grid = (np.arange(1, 20) / 20).tolist()
    thresholds = sorted([usual.threshold, *grid], key=lambda value: abs(value - usual.threshold))
    summed_recalls = {}
    for aggregation in aggregations:
        scans = Decision(aggregation).scan_table(validation, classes, ordered=ordered)
        truth = class_numbers(scans["label"], classes)
        calls = {usual.threshold: class_numbers(scans["predicted"], classes)}
        if len(classes) == 2:
            calls = {value: scans[f"p_{classes[1]}"].to_numpy() > value for value in thresholds}
        for threshold, called in calls.items():
            recalls = (called == truth) / np.bincount(truth)[truth]
            summed_recalls[Decision(aggregation, threshold)] = round(recalls.sum(), 9)
    best = max(summed_recalls, key=summed_recalls.__getitem__)
    sizes = scans.groupby("label")["patient" if "patient" in scans else "scan"].nunique()
    gain = summed_recalls[best] - summed_recalls[usual]
    # With scans of one class only, calling every scan that class would always gain.
    return best if len(sizes) > 1 and gain > 1 / sizes.min() + 1e-6 else usual
