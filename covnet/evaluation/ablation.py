"""The table of an ablation: each model's metrics, and its difference from the first."""

import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np
import pandas as pd

from covnet.errors import CovnetError
from covnet.evaluation.comparison import compare_tables
from covnet.evaluation.flow import accounting
from covnet.evaluation.intervals import Metric
from covnet.evaluation.metrics import COMPARABLE_METRICS
from covnet.evaluation.results import Results
from covnet.evaluation.summary import (
    TWO_TRAININGS,
    caveats,
    comparison_methods,
    difference_cells,
    levels,
    metric_text,
    metric_title,
    people,
    text_table,
    warnings,
)

_DIFFERENCE = ["difference", "difference_low", "difference_high", "p", "verdict"]
_SAME = ["path", "slice", "patient", "label"]

Repeats = Mapping[str, Sequence[Results]]
"""Each model's results, with the same folds in the same repeat."""


@dataclass(frozen=True)
class Ablation:
    """The outcome of an ablation.

    Attributes:
        table: A row for each model and metric. The primary metric comes first.
        legend: How to read it.
        accounting: Sentences on the patients that the table says nothing about.
        notes: Those sentences, and every warning about the first model.
    """

    table: pd.DataFrame
    legend: str
    accounting: list[str]
    notes: list[str]

    @classmethod
    def of(cls, results: Repeats, *, by_branch: bool, primary: str = "auc") -> "Ablation":
        """Compare each model with the first, or with `by_branch` the first with each.

        Either way, "better" speaks for what was added. Only the `primary` metric gets verdicts.
        """
        _check_same_folds(results)
        first, repeats = next(iter(results.items()))
        about, metrics = repeats[0].public, list(dict.fromkeys([primary, *COMPARABLE_METRICS]))
        level = levels(about)[0]
        values = pd.DataFrame(
            {"model": name, "level": level, "metric": metric, **_mean(runs, level, metric)}
            for name, runs in results.items()
            for metric in metrics
        )
        tables = {name: [getattr(r, f"{level}s") for r in runs] for name, runs in results.items()}
        only_folds_vary = all(run.only_folds_vary for runs in results.values() for run in runs)
        compared = compare_tables(
            tables, about["classes"], metrics, same_folds=True, only_folds_vary=only_folds_vary
        )
        compared = compared.rename(columns={"low": "difference_low", "high": "difference_high"})
        compared["comparison"] = compared["model"] + f" − {first}"
        direction = f"Each difference is this row minus “{first}”."
        if by_branch:
            compared["comparison"] = f"{first} − " + compared["model"]
            compared[_DIFFERENCE[:3]] = -compared[[_DIFFERENCE[at] for at in (0, 2, 1)]].to_numpy()
            compared["verdict"] = compared["verdict"].replace(
                {"better": "worse", "worse": "better"}
            )
            direction = (
                f"Each difference is the {first} minus this row, so “better” means that the "
                "branches which the row lacks help."
            )
        compared = compared[["model", "metric", "comparison", *_DIFFERENCE]]
        spread = f" Values are means of {len(repeats)} repeats, ± their standard deviation."
        tested_on = f"the {about.get('set', 'test')} sets"
        if about["protocol"] == "external":
            tested_on = "other data than the models were trained on"
        legend = (
            f"Results are by {level}, on {tested_on}. In brackets are "
            f"95 % intervals over {people(about)}.{spread * (len(repeats) > 1)} {direction} "
        ) + comparison_methods(
            primary, len(repeats), has_folds="folds" in about, only_folds_vary=only_folds_vary
        )
        left_out = accounting(about)
        of_first = [text for text in (*caveats(about), *warnings(about)) if text not in left_out]
        notes = [*left_out, *(f"{first}, in the first repeat: {text}" for text in of_first)]
        notes += [TWO_TRAININGS] * (len(repeats) == 2 and not only_folds_vary)
        table = values.merge(compared, how="left", on=["model", "metric"])
        return cls(table, legend, left_out, notes)

    @property
    def leading_metrics(self) -> list[str]:
        """The metrics that the terminal and the LaTeX table show: the primary one and the next."""
        return list(self.table["metric"].unique()[:2])

    def cells(self, metric: str) -> list[list[str]]:
        """Return a metric's rows as text, under their headings."""
        rows = [["model", metric_title(metric), "difference", "p", "verdict"]]
        for record in self.table[self.table["metric"] == metric].to_dict("records"):
            row = {str(key): value for key, value in record.items() if pd.notna(value)}
            cells = [row["model"], "not defined", "", "", row.get("verdict", "")]
            if "value" in row:
                ends = {end: row.get(end) for end in ("value", "low", "high")}
                cells[1] = metric_text(cast("Metric", ends | {"reason": "no interval"}))
                cells[1] += f" ± {row['sd']:.3f}" if "sd" in row else ""
            if "p" in row:
                cells[2:4] = difference_cells(*(row[key] for key in _DIFFERENCE[:4]))
            rows.append(cells)
        return rows

    def summary(self) -> str:
        """Return the lines that end a command."""
        tables = (text_table(self.cells(metric)) for metric in self.leading_metrics)
        return "\n\n".join([*tables, *(textwrap.fill(t, 100) for t in (self.legend, *self.notes))])


def _mean(repeats: Sequence[Results], level: str, metric: str) -> dict[str, float]:
    """Average a metric and its limits. Repeats test the same patients, so limits do not shrink."""
    by_repeat = pd.DataFrame([run.public[level][metric] for run in repeats])
    ends = by_repeat[["value", "low", "high"]].astype(float)
    deviation = ends["value"].std(skipna=False) if len(repeats) > 1 else np.nan
    means = {str(key): values.mean(skipna=False) for key, values in ends.items()}
    return means | {"sd": deviation, "repeats": len(repeats)}


def _check_same_folds(results: Repeats) -> None:
    def rows(of: Results, *further: str) -> set[tuple[object, ...]]:
        return set(of.slices.filter([*_SAME, *further]).itertuples(index=False))

    baseline = next(iter(results.values()))
    for name, repeats in results.items():
        for run, base in zip(repeats, baseline, strict=True):
            if rows(run, "fold") != rows(base, "fold") or rows(run) != rows(baseline[0]):
                raise CovnetError(
                    f"The variant {name!r} was scored on other slices, labels or folds than the "
                    "first. If the data has changed, start a new ablation."
                )
