"""The curves of a report and of W&B, as points."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from sklearn.metrics import precision_recall_curve, roc_curve

from covnet.evaluation.calibration import binned
from covnet.evaluation.metrics import ranking_scores
from covnet.evaluation.report.appendix import History


class Chart(NamedTuple):
    """Named lines, with their axes' titles. A gap in a line is NaN."""

    title: str
    x: str
    y: str
    lines: dict[str, tuple[np.ndarray, np.ndarray]]


def charts(table: pd.DataFrame, classes: Sequence[str]) -> dict[str, Chart]:
    """Return the ROC, precision-recall and calibration curves that are defined."""
    roc = Chart("ROC", "1 - specificity", "sensitivity", {})
    precision_recall = Chart("Precision and recall", "recall", "precision", {})
    for name, scores in ranking_scores(table, classes).items():
        positive = table["label"] == name
        if positive.nunique() == 2:
            roc.lines[name] = roc_curve(positive, scores)[:2]
            precision, recall, _ = precision_recall_curve(positive, scores, drop_intermediate=True)
            precision_recall.lines[name] = (recall, precision)
    sums = binned(table, classes).sum(0)
    count, probability, error = sums[sums[:, 0] > 0].T
    line = (probability / count, (probability + error) / count)
    name = classes[-1] if len(classes) == 2 else "most probable class"
    calibration = Chart("Calibration", "probability", "frequency", {name: line})
    found = {"roc": roc, "precision_recall": precision_recall, "calibration": calibration}
    return {key: chart for key, chart in found.items() if chart.lines}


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
