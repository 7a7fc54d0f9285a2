"""The curves of a report and of W&B, as points."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
from sklearn.metrics import precision_recall_curve, roc_curve

from covnet.evaluation.calibration import binned
from covnet.evaluation.levels import by_class
from covnet.evaluation.metrics import ranking_scores
from covnet.evaluation.report.appendix import History
from covnet.evaluation.summary import metric_text
from covnet.inference.table import ranked_classes

_RESAMPLES = 200
_GRID = np.linspace(0, 1, 101)


@dataclass(frozen=True)
class Chart:
    """Named lines, with their axes' titles. A gap in a line is NaN.

    Attributes:
        bands: For some lines, the x values and the lower and upper ends of a band.
        notes: For some lines, what the legend adds to their name.
    """

    title: str
    x: str
    y: str
    lines: dict[str, tuple[np.ndarray, np.ndarray]] = field(default_factory=dict)
    bands: dict[str, tuple[np.ndarray, np.ndarray, np.ndarray]] = field(default_factory=dict)
    notes: dict[str, str] = field(default_factory=dict)


def charts(table: pd.DataFrame, classes: Sequence[str]) -> dict[str, Chart]:
    """Return the ROC, decision, precision-recall and calibration curves that are defined."""
    roc, each = Chart("ROC", "1 - specificity", "sensitivity"), by_class(table, classes)
    precision_recall = Chart("Precision and recall", "recall", "precision")
    for name, scores in ranking_scores(table, classes).items():
        positive = (table["label"] == name).to_numpy()
        if positive.any() and not positive.all():
            roc.lines[name] = roc_curve(positive, scores)[:2]
            roc.bands[name] = _band(positive, scores, pd.factorize(table["patient"])[0])
            roc.notes[name] = f", AUC {metric_text(each[name]['auc'])}"
            precision, recall, _ = precision_recall_curve(positive, scores, drop_intermediate=True)
            precision_recall.lines[name] = (recall, precision)
    sums = binned(table, classes).sum(0)
    count, probability, error = sums[sums[:, 0] > 0].T
    line = (probability / count, (probability + error) / count)
    name = classes[-1] if len(classes) == 2 else "most probable class"
    found = {
        "roc": roc,
        "decision": decision_curve(table, classes),
        "precision_recall": precision_recall,
        "calibration": Chart("Calibration", "probability", "frequency", {name: line}),
    }
    return {key: chart for key, chart in found.items() if chart.lines}


def _band(
    positive: np.ndarray, scores: np.ndarray, patient: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return a pointwise 95 % band of an ROC curve, from resampling patients."""
    rng, count, curves = np.random.default_rng(0), patient.max() + 1, []
    order = np.argsort(-scores, kind="stable")
    last_of_ties = np.append(np.diff(scores[order]) != 0, True)
    for _ in range(_RESAMPLES):
        weights = np.bincount(rng.integers(count, size=count), minlength=count)[patient][order]
        hits, alarms = (
            (weights * among[order]).cumsum()[last_of_ties] for among in (positive, ~positive)
        )
        if hits[-1] and alarms[-1]:
            curves.append(np.interp(_GRID, [0, *alarms / alarms[-1]], [0, *hits / hits[-1]]))
    low, high = np.quantile(curves, [0.025, 0.975], axis=0)
    return _GRID, low, high


def decision_curve(table: pd.DataFrame, classes: Sequence[str]) -> Chart:
    """Return the net benefit of acting above each probability (Vickers and Elkin 2006)."""
    chart, thresholds = Chart("Decision curve", "threshold probability", "net benefit"), _GRID[1:-1]
    harm = thresholds / (1 - thresholds)
    for name in ranked_classes(classes):
        positive = (table["label"] == name).to_numpy()[:, None]
        acted = table[f"p_{name}"].to_numpy()[:, None] >= thresholds
        chart.lines[name] = (
            thresholds,
            (acted & positive).mean(0) - (acted & ~positive).mean(0) * harm,
        )
    if len(classes) == 2:
        chart.lines["act on all"] = thresholds, positive.mean() - (1 - positive.mean()) * harm
    chart.lines["act on none"] = thresholds, 0 * harm
    return chart


def learning_chart(histories: Sequence[History]) -> Chart:
    """Return the training and validation loss by epoch, of every fold."""
    lines = {}
    for title, key in (("training", "train/loss"), ("validation", "val/loss")):
        points = []
        for history in histories:
            points += [(record["epoch"] + 1, record[key]) for record in history if key in record]
            points.append((np.nan, np.nan))
        epochs, losses = np.array(points).T
        lines[title] = (epochs, losses)
    return Chart("Learning curves", "epoch", "loss", lines)
