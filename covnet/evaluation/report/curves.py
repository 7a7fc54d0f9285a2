"""The curves of a report and of W&B, as points."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from covnet.evaluation.calibration import binned
from covnet.evaluation.classification import by_class
from covnet.evaluation.predictions import Predictions
from covnet.evaluation.ranking import Ranking, rankings, roc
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
    rates, metrics = Chart("ROC", "1 - specificity", "sensitivity"), by_class(table, classes)
    precision_recall = Chart("Precision and recall", "recall", "precision")
    for name, ranking in rankings(table, classes).items():
        if metrics[name]["auc"]["value"] is not None:
            rates.lines[name] = _corners(ranking)
            rates.bands[name] = _band(ranking)
            rates.notes[name] = f", AUC {metric_text(metrics[name]['auc'])}"
            precision_recall.lines[name] = _precision_by_recall(
                ranking.positive, table[f"p_{name}"]
            )
    line = binned(Predictions(table, classes))[1:]
    name = classes[-1] if len(classes) == 2 else "most probable class"
    curves = {
        "roc": rates,
        "decision": decision_curve(table, classes),
        "precision_recall": precision_recall,
        "calibration": Chart("Calibration", "probability", "frequency", {name: line}),
    }
    return {key: chart for key, chart in curves.items() if chart.lines}


def _corners(ranking: Ranking) -> tuple[np.ndarray, np.ndarray]:
    """Return the points at which an ROC curve turns."""
    counts = [np.count_nonzero(~fold.positive) for fold in ranking.by_fold()]
    steps = np.unique(np.concatenate([np.arange(count + 1) / count for count in counts]))
    # A curve rises vertically, so each rate has a value just below it and one at it.
    sides = np.column_stack([steps - 1e-9, steps]).ravel()
    (hits,) = roc(ranking, sides, np.ones((1, ranking.patient.max() + 1)))
    turns = np.abs(np.diff(hits, prepend=-1)) + np.abs(np.diff(hits, append=2)) > 1e-6
    return steps.repeat(2)[turns], hits[turns]


def _precision_by_recall(positive: np.ndarray, risks: pd.Series) -> tuple[np.ndarray, np.ndarray]:
    """Return the recall and the precision at each threshold, over the risks of all folds."""
    from sklearn.metrics import precision_recall_curve

    precision, recall, _ = precision_recall_curve(positive, risks, drop_intermediate=True)
    return recall[::-1], precision[::-1]


def _band(ranking: Ranking) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return a pointwise 95 % band of an ROC curve, from a Bayesian bootstrap over patients.

    The bootstrap alone would give no width where all positive patients are found. So the lower edge
    allows for one more positive patient who is missed, and the upper edge for one who is found.
    """
    rng = np.random.default_rng(0)
    curves = roc(ranking, _GRID, rng.exponential(size=(_RESAMPLES, ranking.patient.max() + 1)))
    further = rng.beta(1, len(np.unique(ranking.patient[ranking.positive])), (_RESAMPLES, 1))
    low = np.quantile(curves * (1 - further), 0.025, axis=0)
    return _GRID, low, np.quantile(curves * (1 - further) + further, 0.975, axis=0)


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
