"""`report.html`: one page that needs no network."""

from collections.abc import Sequence
from typing import Any

import pandas as pd
from jinja2 import Environment, PackageLoader, StrictUndefined

from covnet.evaluation.curves import loss_lines, plot, roc_lines
from covnet.evaluation.metrics import confusions
from covnet.evaluation.summary import facts, figure_text, metric_title


def render_report(
    metrics: dict[str, Any], slices: pd.DataFrame, history: Sequence[dict[str, float]]
) -> str:
    """Return the page for a run's metrics, slice predictions and learning history."""
    plots, confusion = {}, None
    if classes := metrics.get("classes"):
        confusion = confusions(slices, classes).sum(0).astype(int).tolist()
        if lines := roc_lines(slices, classes):
            plots["ROC by slice"] = plot(lines, "1 - specificity", "sensitivity", unit_square=True)
    if history:
        plots["Learning curves"] = plot(loss_lines(history), "epoch", "loss")
    templates = Environment(
        loader=PackageLoader("covnet.evaluation", ""), autoescape=True, undefined=StrictUndefined
    )
    templates.filters |= {"figure": figure_text, "metric": metric_title}
    return templates.get_template("report.html.jinja").render(
        metrics=metrics, facts=facts(metrics), plots=plots, confusion=confusion
    )
