"""Choosing and fitting what an adaptation changes: nothing, the threshold, or the logits."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from scipy.special import logit
from torch import Tensor

from covnet.adaptation.answers import Answers
from covnet.adaptation.regression import fit_correction
from covnet.adaptation.targets import Target
from covnet.data.labelling import labelled_scans
from covnet.data.splits import deal_patients
from covnet.errors import CovnetError
from covnet.evaluation.levels import patient_table
from covnet.inference.adaptations import Adaptation, Change
from covnet.inference.decision import Decision
from covnet.inference.predictor import Predictor
from covnet.inference.table import class_numbers, probability_columns
from covnet.models.correction import Correction
from covnet.training.deciding import DecisionFitter, choose_rule

_FOLDS = 5


@dataclass(frozen=True)
class Adjustment:
    """What some local patients change in a model.

    Attributes:
        change: The kind of change.
        corrections: One for each of the model's networks, or none if the logits stay as they are.
        decision: The threshold, and the calibration for the local prevalence.
        reached: With a target, the sensitivity and the specificity in the folds that set it.
    """

    change: Change
    corrections: list[Correction]
    decision: Decision
    reached: dict[str, float]

    def apply(self, model: Predictor, record: Adaptation) -> None:
        """Change the model, and add the record to its adaptations."""
        for network, correction in zip(model.networks, self.corrections, strict=False):
            network.correct(correction.to(model.device))
        model.decision, model.adaptations = self.decision, (*model.adaptations, record)


class _Trial(NamedTuple):
    """How a kind of change does on each patient, when it is fitted to the other folds.

    Attributes:
        change: The kind of change.
        logits: (N, networks, classes) for the local slices.
        rule: The pooling and the threshold for scans, on the network's own scale.
        brier: The Brier score by slice, in which all classes count the same.
        balanced_accuracy: By scan, under the rule.
    """

    change: Change
    logits: Tensor
    rule: Decision
    brier: float
    balanced_accuracy: float


def adjust(answers: Answers, target: Target, seed: int) -> Adjustment:
    """Return the change for which folds of some patients give a reason, fitted to all of them."""
    model, trial = answers.model, _chosen_trial(answers, seed)
    change, corrections = trial.change, fitted_corrections(answers, trial.change)
    logits, rule, shift = trial.logits, trial.rule, torch.zeros(len(model.classes))
    reached = {}
    if target.share is not None:
        # The threshold moves into the intercepts, so that slices are called as scans are.
        shift[1] = -logit(target.threshold(*_patient_scores(answers, logits, rule)))
        if change == "none":
            change = "threshold"
            corrections = [Correction(net.width, len(model.classes)) for net in model.networks]
        for correction in corrections:
            correction.intercepts += shift
        logits = logits + shift
        scores, is_positive = _patient_scores(answers, logits, rule)
        rule = replace(rule, threshold=target.threshold(scores, is_positive))
        is_right = (scores > rule.threshold) == is_positive
        reached["sensitivity"] = float(is_right[is_positive].mean())
        reached["specificity"] = float(is_right[~is_positive].mean())
    earlier = model.decision
    learnt_shares = np.exp(earlier.scans.slope * shift.double().numpy())
    fitter = DecisionFitter(
        *(answers.rows, model.classes, learnt_shares, earlier.specificity),
        ordered=model.ordered,
        earlier=earlier,
    )
    decision = fitter.calibrated(rule, answers.table(logits))
    return Adjustment(change, corrections, decision, reached)


def _chosen_trial(answers: Answers, seed: int) -> _Trial:
    """Take the largest change that does better by slice than the model, and no worse by scan."""
    as_it_is, table = _tried(answers, "none", seed), answers.table(answers.logits)
    if as_it_is.balanced_accuracy == 1 and table["predicted"].eq(table["label"]).all():
        return as_it_is
    # Under random labels, any correction that makes the model unsure would beat it. So a correction
    # must also beat the guess that all classes are equally probable.
    of_guessing = 1 - 1 / len(answers.model.classes)
    bounds: dict[Change, float] = {"correction": of_guessing, "threshold": np.inf}
    for change, bound in bounds.items():
        trial = _tried(answers, change, seed)
        is_better = trial.brier < min(as_it_is.brier, bound)
        if is_better and trial.balanced_accuracy >= as_it_is.balanced_accuracy:
            return trial
    return as_it_is


def _tried(answers: Answers, change: Change, seed: int) -> _Trial:
    model, logits = answers.model, answers.logits.clone()
    classes, earlier = model.classes, model.decision
    rule = Decision(earlier.aggregation, earlier.network_threshold)
    if change != "none":
        folds = deal_patients(answers.rows, _FOLDS, seed)
        for is_tested in (folds == fold for fold in np.unique(folds)):
            corrections = fitted_corrections(answers.select(~is_tested), change)
            logits[is_tested] = answers.select(is_tested).corrected(corrections)
        rule = Decision(earlier.aggregation)
    table = answers.table(logits)
    if change != "none" and not table["scan"].is_unique:
        rule = choose_rule(table, classes, ordered=model.ordered, usual=rule)
    # The slope gives the probabilities the confidence that they had on the model's own patients.
    balanced = replace(earlier.slices, factors=None)
    probabilities = balanced.risks(table[probability_columns(classes)].to_numpy())
    errors = probabilities - np.eye(len(classes))[class_numbers(table["label"], classes)]
    brier = np.average(np.square(errors).sum(1), weights=_balancing_weights(table))
    scans = rule.scan_table(table, classes, ordered=model.ordered)
    recalls = scans["predicted"].eq(scans["label"]).groupby(scans["label"]).mean()
    return _Trial(change, logits, rule, float(brier), float(recalls.mean()))


def fitted_corrections(answers: Answers, change: Change) -> list[Correction]:
    """Fit a correction to each of the model's networks."""
    if change == "none":
        return []
    model, rows = answers.model, answers.rows
    logits, features = answers.logits.numpy(), answers.features.numpy()
    if model.network.attends:  # Such a head is linear, and only whole scans have a label for it.
        rows = labelled_scans(rows, model.classes, ordered=model.ordered)
        shares = answers.table(answers.logits)["attention"].to_numpy(np.float32)
        scans = [np.flatnonzero(answers.rows["scan"] == scan) for scan in rows["scan"]]
        logits, features = (
            np.stack([np.tensordot(shares[at], values[at], 1) for at in scans])
            for values in (logits, features)
        )
    labels, weights = class_numbers(rows["label"], model.classes), _balancing_weights(rows)
    return [
        fit_correction(
            *(logits[:, number], features[:, number], labels, weights),
            calibration_slope=calibration.slope,
            only_intercepts=change == "threshold",
        )
        for number, calibration in enumerate(model.calibrations)
    ]


def _balancing_weights(rows: pd.DataFrame) -> np.ndarray:
    """Weight rows so that all classes count the same, and within a class all patients.

    The weights sum to the number of patients.
    """
    slices = rows.groupby(["label", "patient"])["label"].transform("size")
    weights = 1 / (slices * rows.groupby("label")["patient"].transform("nunique")).to_numpy()
    return np.asarray(weights * rows["patient"].nunique() / weights.sum())


def _patient_scores(
    answers: Answers, logits: Tensor, rule: Decision
) -> tuple[pd.Series, pd.Series]:
    """Return each patient's probability of the positive class, and whether they have it."""
    classes = answers.model.classes
    scans = rule.scan_table(answers.table(logits), classes)
    patients = patient_table(scans, classes, [rule], ordered=False)
    is_positive = patients["label"] == classes[1]
    if is_positive.all():
        raise CovnetError(
            "Every patient has a positive slice, so no threshold can be set for them."
        )
    return patients[f"p_{classes[1]}"], is_positive
