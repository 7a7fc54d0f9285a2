"""The tables and figures of a report, as files for a paper."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from covnet.evaluation.flow import flow_table
from covnet.evaluation.report.appendix import Appendix
from covnet.evaluation.report.features import one_row_per_feature
from covnet.evaluation.report.methods import methods
from covnet.evaluation.summary import caveats, levels
from covnet.storage.atomic import write_text
from covnet.storage.tables import write_csv


def write_paper(
    folder: Path,
    metrics: dict[str, Any],
    appendix: Appendix,
    plots: Mapping[str, str],
    weights: pd.DataFrame,
) -> None:
    """Write a classifier's aggregates. Like the report, they hold nothing of any one patient."""
    write_common_files(folder, metrics, appendix, plots, methods(metrics, appendix))
    columns = ["level", "of", "metric", "value", "low", "high", "reason"]
    results = pd.DataFrame(_rows(metrics), columns=columns).round(4)
    write_csv(folder / "results.csv", results.assign(caveat=" ".join(caveats(metrics))))
    if "gain" in metrics:
        write_csv(folder / "gain.csv", pd.DataFrame(metrics["gain"]).round(4))
    if not weights.empty:
        write_csv(folder / "features.csv", one_row_per_feature(weights).round(6))


def write_common_files(
    folder: Path, metrics: dict[str, Any], appendix: Appendix, plots: Mapping[str, str], text: str
) -> None:
    """Write what a run's and an ablation's paper both need: the cohort, plots and methods."""
    tables = {"characteristics": appendix.characteristics, "flow": flow_table(metrics)}
    for name, rows in tables.items():
        if rows:
            write_csv(folder / f"{name}.csv", pd.DataFrame(rows[1:], columns=rows[0]))
    write_text(folder / "methods.txt", text.encode(errors="replace").decode() + "\n")
    for key, svg in plots.items():
        write_text(folder / f"{key}.svg", svg)


def _rows(metrics: dict[str, Any]) -> Iterator[dict[str, Any]]:
    shown = levels(metrics)
    subsets = [(level, "all", metrics[level]) for level in shown]
    for level in shown:
        subsets += [(level, f"class {n}", row) for n, row in metrics["by_class"][level].items()]
    for fold in metrics.get("folds", []):
        subsets += [(lv, f"fold {fold['fold']}", fold[lv]) for lv in shown if lv in fold]
    for name, group in metrics["by_group"].items():
        subsets += [(level, f"group {name}", group[level]) for level in shown]
    for column, subgroups in metrics["by_subgroup"].items():
        subsets += [(shown[0], f"{column}: {name}", row) for name, row in subgroups.items()]
    for level, name, row in subsets:
        for metric, values in row.items():
            if isinstance(values, dict):
                yield {"level": level, "of": name, "metric": metric, **values}
