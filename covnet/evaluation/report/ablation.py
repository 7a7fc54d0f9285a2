"""The files of an ablation. They hold nothing of any one patient."""

import re
import unicodedata
from pathlib import Path

import pandas as pd

from covnet.evaluation.ablation import COMPARED, METRICS, Ablation, Repeats
from covnet.evaluation.report.curves import Chart, charts
from covnet.evaluation.report.page import render
from covnet.evaluation.report.plots import as_svg, forest
from covnet.evaluation.summary import caveats, facts, levels, metric_title, warnings
from covnet.storage.atomic import write_text
from covnet.storage.tables import write_csv


def _greek(letter: str) -> str:
    name = unicodedata.name(letter).split()[-1].replace("LAMDA", "LAMBDA")
    return name.title() if letter.isupper() else name.lower()


_LATEX = {
    **{sign: f"\\{sign}" for sign in "&%$#_{}"},
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"},
    **{sign: f"${sign}$" for sign in "<>|"},
    **{sign: f"$\\{name}$" for sign, name in zip("≤≥×→", ("le", "ge", "times", "to"), strict=True)},
    **{sign: f"$\\{_greek(sign)}$" for sign in "αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΦΨΩ"},
    **{
        "−": "$-$",
        "[": "{[}",
        "*": "{*}",
        "±": r"$\pm$",
        "–": "--",
        "“": "``",
        "”": "''",
        "\n": " ",
    },
}


def write_ablation(folder: Path, ablation: Ablation, results: Repeats) -> None:
    """Write `report.html`, `ablation.tex` and last `ablation.csv`."""
    first, table = next(iter(results.values()))[0], ablation.table
    metrics = first.metrics
    plots = {
        f"The difference in {metric_title(metric)}": forest(metric, own.dropna(subset="p"))
        for metric in COMPARED
        if (own := table[table["metric"] == metric])["p"].notna().any()
    }
    for title, chart in _rocs(results, levels(metrics)[0]).items():
        plots[title] = as_svg("roc", chart)
    page = render(
        "ablation",
        metrics=metrics,
        legend=ablation.legend,
        warnings=[*caveats(metrics), *warnings(metrics)],
        tables=[ablation.cells(metric) for metric in COMPARED],
        further=[ablation.cells(metric) for metric in METRICS if metric not in COMPARED],
        plots=plots,
        facts=facts(metrics),
        findings=[finding | {"examples": []} for finding in first.appendix.findings],
    )
    write_text(folder / "report.html", page)
    write_text(folder / "ablation.tex", _latex(ablation))
    write_csv(folder / "ablation.csv", table.round(6))


def _rocs(results: Repeats, level: str) -> dict[str, Chart]:
    """Return a chart for each class, with every model's curve in the first repeat."""
    found: dict[str, Chart] = {}
    for model, (first, *_) in results.items():
        table: pd.DataFrame = getattr(first, f"{level}s")
        if own := charts(table, first.about["classes"]).get("roc"):
            for name, line in own.lines.items():
                title = f"ROC curves for {name}, in the first repeat"
                found.setdefault(title, Chart(own.title, own.x, own.y)).lines[model] = line
    return found


def _latex(ablation: Ablation) -> str:
    def escaped(text: str) -> str:
        text = "".join(_LATEX.get(character, character) for character in text)
        return re.sub(r"(?<!-)-(?=\d\.)", "$-$", text)

    lines = [
        r"\begin{table}",
        r"\centering\scriptsize\setlength{\tabcolsep}{3pt}",
        rf"\caption{{{escaped(ablation.legend)}}}",
    ]
    lines += [r"\medskip", r"\begin{tabular}{lllll}", r"\hline"]
    for metric in COMPARED:
        head, *rows = (" & ".join(map(escaped, row)) + r" \\" for row in ablation.cells(metric))
        lines += [head, r"\hline", *rows, r"\hline"]
    return "\n".join([*lines, r"\end{tabular}", r"\end{table}", ""])
