"""The results before and after adapting, from folds of the local patients."""

from dataclasses import replace

import numpy as np
import pandas as pd
from torch import Tensor

from covnet.adaptation.adjusting import adjust
from covnet.adaptation.answers import Answers
from covnet.adaptation.targets import Target
from covnet.data.cohort import Cohort
from covnet.data.splits import Splitter, deal_patients
from covnet.errors import CovnetError
from covnet.evaluation.audit.shortcuts import shortcut_predictions
from covnet.evaluation.gain import gain_of
from covnet.evaluation.levels import LOCAL_FOLD
from covnet.evaluation.report.appendix import Appendix
from covnet.evaluation.results import Results
from covnet.evaluation.scoring import results_of
from covnet.evaluation.summary import levels, metric_text
from covnet.inference.predictor import Predictor
from covnet.inference.runtime import Runtime


def before_and_after(
    answers: Answers,
    cohort: Cohort,
    target: Target,
    splitter: Splitter,
    runtime: Runtime,
    *,
    audit: bool,
) -> tuple[Results, Results]:
    """Score each patient with the model as it is, and as adapted on the other folds.

    Each fold repeats every choice that the final model makes, so no patient has helped to choose
    or to fit what scores them.

    Args:
        answers: The model's answers for all rows of the cohort.
        cohort: The local patients.
        target: What the threshold is to reach.
        splitter: The number of folds, and their seed.
        runtime: The device and precision that gave the answers.
        audit: Whether the audit's shortcuts get the same folds.

    Returns:
        The results before, and those after, which have the paired difference as `gain`.
    """
    folds = deal_patients(answers.rows, splitter.folds, splitter.seed)

    def scored(model: Predictor, fold: int | None, tested: Answers, logits: Tensor) -> Results:
        rows = tested.rows.index.to_numpy(), logits.softmax(2).numpy(), tested.attention
        return results_of(model, cohort, rows, runtime, replace(splitter, fold=fold))

    before, by_fold = scored(answers.model, None, answers, answers.logits), []
    _check_not_reversed(before)
    for fold in range(splitter.folds):
        tested = answers.select(is_tested := folds == fold)
        adjustment = adjust(answers.select(~is_tested), target, splitter.seed)
        adapted = answers.model.with_decision(adjustment.decision)
        by_fold.append(scored(adapted, fold, tested, tested.corrected(adjustment.corrections)))
        if audit:
            split = cohort.with_parts(pd.Series(np.where(is_tested, "test", "train")))
            by_fold[-1].appendix = Appendix(shortcut_predictions=shortcut_predictions(split))
    after = Results.joined(by_fold)
    after = replace(after, slices=after.slices.rename(columns={"fold": LOCAL_FOLD}))
    return before, replace(after, about=after.about | {"gain": gain_of(after, before)})


def _check_not_reversed(before: Results) -> None:
    """Refuse two classes that the model ranks clearly the wrong way round, lest it learn that."""
    auc = before.metrics[levels(before.metrics)[0]]["auc"]
    if before.about["positive"] and auc["high"] is not None and auc["high"] < 0.5:
        raise CovnetError(
            f"The model ranks these patients the wrong way round, with an AUC of "
            f"{metric_text(auc)}, so their labels may be swapped. Check the labels and any "
            "--data.rename. If they are right, this model is of no use here: train a new one."
        )
