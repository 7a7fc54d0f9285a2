"""The pages of a run and of an audit. Only `cases.html` holds anything of a patient."""

import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd
from jinja2 import Environment, PackageLoader, StrictUndefined

from covnet.evaluation.audit import Finding
from covnet.evaluation.metrics import confusions
from covnet.evaluation.report.appendix import Appendix, Mistake
from covnet.evaluation.report.curves import Chart, charts, learning_chart
from covnet.evaluation.report.methods import methods
from covnet.evaluation.summary import facts, figure_text, metric_title, warnings
from covnet.storage.atomic import write_text


def run_page(metrics: dict[str, Any], slices: pd.DataFrame, appendix: Appendix) -> str:
    """Return the page for a run's metrics and slice predictions."""
    classes = metrics.get("classes")
    shown = charts(slices, classes) if classes else {}
    if appendix.histories:
        shown["learning"] = learning_chart(appendix.histories)
    rule = metrics.get("folds", [metrics])[0].get("decision", {})
    return _render(
        "run",
        metrics=metrics,
        facts=facts(metrics),
        specificity=rule.get("specificity"),
        plots={chart.title: _svg(key, chart) for key, chart in shown.items()},
        confusion=classes and confusions(slices, classes).sum(0).astype(int).tolist(),
        findings=appendix.findings,
        warnings=warnings(metrics),
        methods=classes and methods(metrics, appendix),
    )


def audit_page(title: str, about: dict[str, str], findings: Sequence[Finding]) -> str:
    """Return the page for a dataset's audit."""
    return _render("audit", dataset=title, facts=about, findings=findings)


def write_cases(
    folder: Path,
    title: str,
    findings: Sequence[Finding],
    pictures: Mapping[str, str],
    mistakes: Sequence[Mistake],
) -> None:
    """Write `cases.html`, if there is any error, copy or shared patient to show."""
    path, examples = folder / "cases.html", [finding for finding in findings if finding["examples"]]
    if not (examples or mistakes):
        path.unlink(missing_ok=True)
        return
    shown = {"examples": examples, "pictures": pictures, "mistakes": mistakes}
    write_text(path, _render("cases", dataset=title, facts={}, findings=[], **shown))


def _render(name: str, **values: Any) -> str:
    templates = Environment(
        loader=PackageLoader("covnet.evaluation.report", ""),
        autoescape=True,
        undefined=StrictUndefined,
    )
    templates.filters |= {"figure": figure_text, "metric": metric_title}
    # A file name's bytes may be no valid text.
    return (
        templates.get_template(f"{name}.html.jinja")
        .render(values)
        .encode(errors="replace")
        .decode()
    )


def _svg(key: str, chart: Chart) -> str:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    # Text stays text: a `$` in a class name is no formula, and the browser's fonts draw it.
    style = {"text.parse_math": False, "svg.fonttype": "none", "svg.hashsalt": key}
    with rc_context(style):  # type: ignore[arg-type]
        figure = Figure(figsize=(4.4, 3.6), layout="constrained")
        axes = figure.add_subplot(xlabel=chart.x, ylabel=chart.y)
        axes.spines[["top", "right"]].set_visible(False)
        marker = "." if key in ("learning", "calibration") else ""
        drawn = [axes.plot(*xy, marker=marker)[0] for xy in chart.lines.values()]
        axes.legend(drawn, list(chart.lines), frameon=False)
        if key == "learning":
            axes.locator_params("x", integer=True, min_n_ticks=1)
        else:
            axes.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
        if key in ("roc", "calibration"):
            axes.plot([0, 1], [0, 1], color="0.7", linestyle=":")
        svg = io.StringIO()
        figure.savefig(
            svg, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type"))
        )
    return svg.getvalue()[svg.getvalue().index("<svg") :]
