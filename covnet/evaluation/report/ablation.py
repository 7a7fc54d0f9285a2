"""The files of an ablation. They hold nothing of any one patient."""

from pathlib import Path

import pandas as pd

from covnet.evaluation.ablation import Ablation, Repeats
from covnet.evaluation.flow import flow_table
from covnet.evaluation.report.curves import Chart, charts
from covnet.evaluation.report.latex import escaped
from covnet.evaluation.report.methods import ablation_methods
from covnet.evaluation.report.page import render
from covnet.evaluation.report.paper import write_common_files
from covnet.evaluation.report.plots import as_svg, forest
from covnet.evaluation.summary import facts, levels, metric_title
from covnet.storage.atomic import write_text
from covnet.storage.tables import write_csv


def write_ablation(folder: Path, ablation: Ablation, results: Repeats) -> None:
    """Write `paper/`, `report.html`, `ablation.tex` and last `ablation.csv`."""
    first, table = next(iter(results.values()))[0], ablation.table
    metrics, plots, titles = first.public, {}, {}
    for metric in ablation.leading_metrics:
        if len(rows := table[table["metric"] == metric].dropna(subset="p")):
            key = f"difference_in_{metric}"
            plots[key], titles[key] = forest(key, rows), f"The difference in {metric_title(metric)}"
    for number, (name, chart) in enumerate(_rocs(results, levels(metrics)[0]).items(), 1):
        key = "roc" if len(metrics["classes"]) == 2 else f"roc_{number}"
        plots[key], titles[key] = (
            as_svg("roc", chart),
            f"ROC curves for {name}, in the first repeat",
        )
    models = {name: repeats[0].appendix for name, repeats in results.items()}
    methods = ablation_methods(metrics, models, ablation.legend)
    write_common_files(folder / "paper", metrics, first.appendix, plots, methods)
    further = [name for name in table["metric"].unique() if name not in ablation.leading_metrics]
    page = render(
        "ablation",
        metrics=metrics,
        legend=ablation.legend,
        warnings=ablation.notes,
        tables=list(map(ablation.cells, ablation.leading_metrics)),
        further=list(map(ablation.cells, further)),
        plots=plots,
        titles=titles,
        flow=flow_table(metrics),
        methods=methods,
        facts=facts(metrics),
        findings=[finding | {"examples": []} for finding in first.appendix.findings],
    )
    write_text(folder / "report.html", page)
    write_text(folder / "ablation.tex", _latex(ablation))
    write_csv(folder / "ablation.csv", table.round(6))


def _rocs(results: Repeats, level: str) -> dict[str, Chart]:
    """Return a chart for each ranked class, with every model's curve in the first repeat."""
    by_class: dict[str, Chart] = {}
    for model, (first, *_) in results.items():
        table: pd.DataFrame = getattr(first, f"{level}s")
        if roc := charts(table, first.about["classes"]).get("roc"):
            for name, line in roc.lines.items():
                by_class.setdefault(name, Chart(roc.title, roc.x, roc.y)).lines[model] = line
    return by_class


def _latex(ablation: Ablation) -> str:
    caption = " ".join([ablation.legend, *ablation.accounting])
    lines = [
        r"\begin{table}",
        r"\centering\scriptsize\setlength{\tabcolsep}{3pt}",
        rf"\caption{{{escaped(caption)}}}",
    ]
    lines += [r"\medskip", r"\begin{tabular}{lllll}", r"\hline"]
    for metric in ablation.leading_metrics:
        head, *rows = (" & ".join(map(escaped, row)) + r" \\" for row in ablation.cells(metric))
        lines += [head, r"\hline", *rows, r"\hline"]
    return "\n".join([*lines, r"\end{tabular}", r"\end{table}", ""])
