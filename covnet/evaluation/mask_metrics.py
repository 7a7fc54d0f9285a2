"""Segmentation metrics of a table of overlap counts, with intervals over patients."""

from collections.abc import Callable

import numpy as np
import pandas as pd

from covnet.evaluation.intervals import Metric
from covnet.evaluation.overlap import COUNTS, overlap_scores
from covnet.evaluation.proportions import bounded_score

_LESION_MEASURES = ("global_accuracy", "mean_accuracy", "mean_iou", "weighted_iou", "boundary_f1")
_EMPTY = "nothing is marked in any mask"


def _counts(table: pd.DataFrame, target: str) -> pd.DataFrame:
    return table[[f"{target}_{count}" for count in COUNTS]]


def _targets(table: pd.DataFrame) -> list[str]:
    return [target for target in ("lung", "lesion") if f"{target}_{COUNTS[0]}" in table]


def with_dice(table: pd.DataFrame) -> pd.DataFrame:
    """Add each row's Dice for the lungs and lesions, where the table has their counts."""
    dice = {t: overlap_scores(_counts(table, t).to_numpy())["dice"] for t in _targets(table)}
    return table.assign(**{f"{target}_dice": values.round(6) for target, values in dice.items()})


def scan_counts(slices: pd.DataFrame) -> pd.DataFrame:
    """Sum the counts of each scan's slices."""
    columns = [column for target in _targets(slices) for column in _counts(slices, target)]
    sums = slices.groupby(["scan", "patient"], sort=False)[columns].sum()
    return with_dice(sums.reset_index())


def mean_dice(table: pd.DataFrame) -> dict[str, Metric]:
    """Return the mean of each row's Dice. A row whose two masks are empty has none."""
    metrics = {}
    for target in _targets(table):
        dice = with_dice(table)[f"{target}_dice"].groupby(table["patient"]).agg(["sum", "count"])
        sums = dice.to_numpy()
        metrics[f"mean_{target}_dice"] = _metric(sums, lambda s: s[..., 0] / s[..., 1], sums[:, 1])
    return metrics


def pooled_overlap(table: pd.DataFrame) -> dict[str, Metric]:
    """Return Dice over all pixels together, and for lesions the measures that count background."""
    metrics = {}
    for target in _targets(table):
        counts = _counts(table, target).groupby(table["patient"]).sum().to_numpy()
        for measure in ("dice", *(_LESION_MEASURES if target == "lesion" else ())):
            metrics[f"{target}_{measure}"] = _metric(
                counts, lambda sums, name=measure: overlap_scores(sums)[name], counts.sum(1)
            )
    return metrics


def _metric(counts: np.ndarray, score: Callable[..., np.ndarray], weight: np.ndarray) -> Metric:
    """Return a score of summed counts, with an interval over the patients who have any weight."""
    return bounded_score(counts[weight > 0], score, _EMPTY).metric()
