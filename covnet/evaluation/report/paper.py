"""The tables and figures of a report, as files for a paper."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from covnet.evaluation.report.appendix import Appendix
from covnet.evaluation.report.methods import methods
from covnet.evaluation.summary import caveats, levels
from covnet.storage.atomic import write_text
from covnet.storage.tables import write_csv


def write_paper(
    folder: Path, metrics: dict[str, Any], appendix: Appendix, plots: Mapping[str, str]
) -> None:
    """Write a classifier's aggregates. Like the report, they hold nothing of any one patient."""
    for name, rows in (("characteristics", appendix.characteristics), ("flow", appendix.flow)):
        if rows:
            write_csv(folder / f"{name}.csv", pd.DataFrame(rows[1:], columns=rows[0]))
    columns = ["level", "of", "metric", "value", "low", "high", "reason"]
    results = pd.DataFrame(_rows(metrics), columns=columns).round(4)
    write_csv(folder / "results.csv", results.assign(caveat=" ".join(caveats(metrics))))
    write_text(
        folder / "methods.txt", methods(metrics, appendix).encode(errors="replace").decode() + "\n"
    )
    for key, svg in plots.items():
        write_text(folder / f"{key}.svg", svg)


def _rows(metrics: dict[str, Any]) -> Iterator[dict[str, Any]]:
    shown = levels(metrics)
    groups = [(level, "all", metrics[level]) for level in shown]
    for level in shown:
        groups += [(level, f"class {n}", own) for n, own in metrics["by_class"][level].items()]
    for fold in metrics.get("folds", []):
        name = f"group {fold['group']}" if fold.get("group") else f"fold {fold['fold']}"
        groups += [(level, name, fold[level]) for level in shown if level in fold]
    for column, subgroups in metrics["by_subgroup"].items():
        groups += [(shown[0], f"{column}: {name}", own) for name, own in subgroups.items()]
    for level, name, own in groups:
        for metric, values in own.items():
            if isinstance(values, dict):
                yield {"level": level, "of": name, "metric": metric, **values}
