"""The curves of a report, as points and as inline SVG."""

import io
from collections.abc import Sequence

import numpy as np
import pandas as pd
from sklearn.metrics import roc_curve

from covnet.evaluation.metrics import ranking_scores

Lines = dict[str, tuple[np.ndarray, np.ndarray]]


def roc_lines(table: pd.DataFrame, classes: Sequence[str]) -> Lines:
    """Return the false and true positive rates of each class that has both kinds of slice."""
    lines = {}
    for name, scores in ranking_scores(table, classes).items():
        positive = table["label"] == name
        if positive.nunique() == 2:
            false_rate, true_rate, _ = roc_curve(positive, scores)
            lines[name] = (false_rate, true_rate)
    return lines


def loss_lines(history: Sequence[dict[str, float]]) -> Lines:
    """Return the training and validation loss by epoch."""
    lines = {}
    for title, key in (("training", "train/loss"), ("validation", "val/loss")):
        if points := [(record["epoch"] + 1, record[key]) for record in history if key in record]:
            epochs, losses = np.array(points).T
            lines[title] = (epochs, losses)
    return lines


def plot(lines: Lines, x_label: str, y_label: str, *, unit_square: bool = False) -> str:
    """Draw lines as an `<svg>` element."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    # Text stays text: a `$` in a class name is no formula, and the browser's fonts draw it.
    style = {"text.parse_math": False, "svg.fonttype": "none", "svg.hashsalt": "covnet"}
    with rc_context(style):  # type: ignore[arg-type]
        figure = Figure(figsize=(4.4, 3.6), layout="constrained")
        axes = figure.add_subplot(xlabel=x_label, ylabel=y_label)
        axes.spines[["top", "right"]].set_visible(False)
        drawn = [axes.plot(*xy, marker="" if unit_square else ".")[0] for xy in lines.values()]
        axes.legend(drawn, list(lines), frameon=False)
        if unit_square:
            axes.plot([0, 1], [0, 1], color="0.7", linestyle=":")
        else:
            axes.locator_params("x", integer=True, min_n_ticks=1)
        svg = io.StringIO()
        figure.savefig(
            svg, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type"))
        )
    return svg.getvalue()[svg.getvalue().index("<svg") :]
