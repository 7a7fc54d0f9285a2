"""From slice probabilities to one answer for each scan."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, get_args

import numpy as np
import pandas as pd
from scipy.special import logit, softmax

from covnet.data.labelling import labelled_scans
from covnet.inference.calibration import Calibration
from covnet.inference.table import DECIMALS, probability_columns, slice_table

Aggregation = Literal["mean", "top_quarter", "max", "attention"]
Level = Literal["slice", "scan", "patient"]
Cuts = tuple[float, ...] | None
"""The risk above which the positive class is flagged, or each of more than two classes."""

_SMALLEST_RISK = 10.0**-DECIMALS


def _aggregate(
    probabilities: np.ndarray, attention: np.ndarray, aggregation: Aggregation
) -> np.ndarray:
    if aggregation == "attention":
        return np.asarray(softmax(attention @ np.log(probabilities.clip(_SMALLEST_RISK / 2))))
    count = len(probabilities)
    kept = {"mean": count, "top_quarter": -(-count // 4), "max": 1}[aggregation]
    if probabilities.shape[1] == 2:  # Disease may show on a few slices only.
        return np.asarray(probabilities[np.argsort(probabilities[:, 1])[-kept:]].mean(0))
    highest = np.sort(probabilities, 0)[-kept:].mean(0)
    return np.asarray(highest / highest.sum())


def _both_classes(positive: float) -> np.ndarray:
    return np.array([1 - positive, positive])


@dataclass(frozen=True)
class Decision:
    """How a network's probabilities become risks and answers.

    A network that was trained with class weights sees every class as equally common. Slices are
    pooled, and classes are called, on the network's own scale. Calibration comes last. The
    threshold and the cuts are stated as calibrated risks, because those are what is reported.

    Attributes:
        aggregation: How a scan's slices are pooled.
        threshold: The risk above which a scan of a binary task is called positive.
        specificity: The specificity that the cuts reached on the validation set.
        slice_cuts: The risks above which a slice is flagged at that specificity.
        scan_cuts: The same for a scan.
        slices: The calibration of a slice's probabilities.
        scans: The calibration of the pooled probabilities of a scan.
        patients: With two classes, the calibration of a patient's most likely positive scan. None
            means that of the scans.
    """

    aggregation: Aggregation = "mean"
    threshold: float = 0.5
    specificity: float = 0.9
    slice_cuts: Cuts = None
    scan_cuts: Cuts = None
    slices: Calibration = Calibration()
    scans: Calibration = Calibration()
    patients: Calibration | None = None

    def __post_init__(self) -> None:
        if self.aggregation not in get_args(Aggregation) or not 0 < self.threshold < 1:
            raise ValueError(f"not a decision rule: {self}")

    def stored(self) -> dict[str, Any]:
        """Return the rule as checkpoints and `metrics.json` hold it."""
        stored: dict[str, Any] = {
            "pooling": self.aggregation,
            "threshold": self.threshold,
            "specificity": self.specificity,
            "slice_cuts": self.slice_cuts and list(self.slice_cuts),
            "scan_cuts": self.scan_cuts and list(self.scan_cuts),
        }
        calibrations = {"slice": self.slices, "scan": self.scans, "patient": self.patients}
        for level, calibration in calibrations.items():
            if calibration is not None:
                stored[f"{level}_factors"] = calibration.factors and list(calibration.factors)
                stored[f"{level}_slope"] = calibration.slope
        return stored

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> "Decision":
        """Return the rule that `stored` gave."""

        def numbers(key: str) -> tuple[float, ...] | None:
            return tuple(stored[key]) if stored.get(key) else None

        def calibration(level: Level) -> Calibration:
            return Calibration(numbers(f"{level}_factors"), stored.get(f"{level}_slope", 1.0))

        return cls(
            stored["pooling"],
            stored["threshold"],
            stored.get("specificity", cls.specificity),
            numbers("slice_cuts"),
            numbers("scan_cuts"),
            calibration("slice"),
            calibration("scan"),
            calibration("patient") if "patient_slope" in stored else None,
        )

    def above(self, probability: float) -> "Decision":
        """Return the rule with a threshold that is given on the network's own scale."""
        if len(self.scans.factors or ()) > 2:  # Only a binary task has a threshold.
            return self
        risk = round(float(self.scans.risks(_both_classes(probability))[1]), DECIMALS)
        return replace(self, threshold=min(max(risk, _SMALLEST_RISK), 1 - _SMALLEST_RISK))

    @property
    def network_threshold(self) -> float:
        """The threshold on the network's own scale."""
        if len(self.scans.factors or ()) > 2:
            return self.threshold
        return round(float(self.scans.inverse(_both_classes(self.threshold))[1]), DECIMALS)

    def cuts(self, level: Level) -> Cuts:
        """Return the risks above which a slice, a scan or a patient is flagged."""
        if level == "slice":
            return self.slice_cuts
        if level == "scan" or self.scan_cuts is None or self.patients is None:
            return self.scan_cuts
        return (float(self._patient_risks(_both_classes(self.scan_cuts[0]))[1]),)

    def scan_table(
        self, slices: pd.DataFrame, classes: Sequence[str], *, ordered: bool = False
    ) -> pd.DataFrame:
        """Return a row for each scan.

        A binary task gets a `margin`, the log-odds above the threshold, which stays comparable
        between folds that chose different rules.
        """
        scans = slices.filter(["scan", "patient", "label"])
        if "label" in scans:
            scans = labelled_scans(scans, classes, ordered=ordered)
        scans = scans.drop_duplicates("scan").reset_index(drop=True)
        rows_by_scan = slices.groupby("scan").indices
        scan_rows = [rows_by_scan[scan] for scan in scans["scan"]]
        probabilities = self.slices.inverse(slices[probability_columns(classes)].to_numpy())
        attention = slices["attention"].to_numpy() if "attention" in slices else probabilities[:, 0]
        pooled = [
            _aggregate(probabilities[rows], attention[rows], self.aggregation) for rows in scan_rows
        ]
        scans["slices"] = list(map(len, scan_rows))
        scans = slice_table(scans, np.stack(pooled), classes, self.scans)
        if len(classes) > 2:
            return scans
        positive = scans[f"p_{classes[1]}"].to_numpy()
        margin = logit(positive.clip(1e-7, 1 - 1e-7)) - logit(self.threshold)
        predicted = np.array(classes)[(positive > self.threshold).astype(int)]
        return scans.assign(predicted=predicted, margin=margin.round(DECIMALS))

    def as_patients(self, scans: pd.DataFrame, classes: Sequence[str]) -> pd.DataFrame:
        """Give the rows of the patients' most likely positive scans the risks of the patients.

        The highest of several scans' risks is too high to be the patient's risk.
        """
        if self.patients is None:
            return scans
        columns = probability_columns(classes)
        risks = self._patient_risks(scans[columns].to_numpy())
        return scans.assign(**dict(zip(columns, risks.T, strict=True)))

    def _patient_risks(self, scan_risks: np.ndarray) -> np.ndarray:
        calibration = self.patients or self.scans
        return calibration.risks(self.scans.inverse(scan_risks)).round(DECIMALS)


def common_decision(decisions: Sequence[Decision]) -> Decision:
    """Return the rule for a mean of folds: their usual aggregation, at its mean threshold."""
    aggregation = Counter(decision.aggregation for decision in decisions).most_common(1)[0][0]
    alike = [decision for decision in decisions if decision.aggregation == aggregation]
    patients = [decision.patients or decision.scans for decision in alike]
    has_patients = any(decision.patients for decision in alike)
    # A scan's calibration belongs to its aggregation, unless it only corrects for prevalence.
    is_recalibrated = any(decision.scans.slope != 1 for decision in decisions)
    return Decision(
        aggregation,
        specificity=decisions[0].specificity,
        slice_cuts=_mean_cuts([decision.slice_cuts for decision in decisions]),
        scan_cuts=_mean_cuts([decision.scan_cuts for decision in alike]),
        slices=Calibration.mean([decision.slices for decision in decisions]),
        scans=Calibration.mean([rule.scans for rule in (alike if is_recalibrated else decisions)]),
        patients=Calibration.mean(patients) if has_patients else None,
    ).above(float(np.mean([decision.network_threshold for decision in alike])))


def _mean_cuts(cuts_by_fold: Sequence[Cuts]) -> Cuts:
    present = [cuts for cuts in cuts_by_fold if cuts is not None]
    return tuple(np.mean(present, 0).round(DECIMALS).tolist()) if present else None
