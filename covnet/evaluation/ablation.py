"""The table of an ablation: each model's metrics, and its difference from the first."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from covnet.errors import CovnetError
from covnet.evaluation.comparison import compare_tables
from covnet.evaluation.results import Results
from covnet.evaluation.summary import levels, metric_text, metric_title, people

METRICS = ("auc", "accuracy", "balanced_accuracy", "sensitivity", "specificity")
COMPARED = METRICS[:2]
_DIFFERENCE = ["difference", "difference_low", "difference_high", "p", "verdict"]
_SAME = ["path", "slice", "patient", "label"]

Repeats = Mapping[str, Sequence[Results]]
"""Each model's results, with the same folds in the same repeat."""


@dataclass(frozen=True)
class Ablation:
    """The outcome.

    Attributes:
        table: A row for each model and metric.
        legend: How to read it.
    """

    table: pd.DataFrame
    legend: str

    @classmethod
    def of(cls, results: Repeats, *, by_branch: bool) -> "Ablation":
        """Compare each model with the first, or with `by_branch` the first with each.

        Either way, "better" speaks for what was added.
        """
        _check_same_folds(results)
        first, (one, *others) = next(iter(results.items()))
        level = levels(one.metrics)[0]
        rows = [
            {"model": name, "level": level, "metric": metric, **_over(own, level, metric)}
            for name, own in results.items()
            for metric in METRICS
        ]
        tables = {name: [getattr(r, f"{level}s") for r in own] for name, own in results.items()}
        found = compare_tables(tables, one.about["classes"], COMPARED, same_folds=True)
        found = found.rename(columns={"low": "difference_low", "high": "difference_high"})
        found["comparison"] = found["model"] + f" − {first}"
        if by_branch:
            found["comparison"] = f"{first} − " + found["model"]
            found[_DIFFERENCE[:3]] = -found[[_DIFFERENCE[at] for at in (0, 2, 1)]].to_numpy()
            found["verdict"] = found["verdict"].replace({"better": "worse", "worse": "better"})
        found = found[["model", "metric", "comparison", *_DIFFERENCE]]
        table = pd.DataFrame(rows).merge(found, how="left", on=["model", "metric"])
        direction = f"Each difference is this row minus “{first}”."
        if by_branch:
            direction = (
                f"Each difference is the {first} minus this row, so “better” means that the "
                "branches which the row lacks help."
            )
        repeats = f" Values are means of {len(others) + 1} repeats, ± their standard deviation."
        legend = (
            f"Results are by {level}, on the {one.about.get('set', 'test')} sets. In brackets are "
            f"95 % intervals over {people(one.metrics)}.{repeats * bool(others)} {direction} Its "
            "interval and p-value have Bonferroni's correction for the whole table."
        )
        return cls(table, legend)

    def cells(self, metric: str) -> list[list[str]]:
        """Return a metric's rows as text, under their headings."""
        rows = [["model", metric_title(metric), "difference", "p", "verdict"]]
        for row in self.table[self.table["metric"] == metric].to_dict("records"):
            known = {str(key): value for key, value in row.items() if pd.notna(value)}
            own = [known["model"], "not defined", "", "", known.get("verdict", "")]
            if "value" in known:
                spread = f" ± {known['sd']:.3f}" if "sd" in known else ""
                ends = {end: known.get(end) for end in ("value", "low", "high")}
                own[1] = metric_text(ends | {"reason": "no interval"}) + spread  # type: ignore[arg-type]
            if "p" in known:
                text = "{difference:+z.3f} ({difference_low:+z.3f} to {difference_high:+z.3f})"
                own[2:4] = (
                    text.format(**known),
                    f"{p:.3f}" if (p := known["p"]) >= 1e-3 else "< 0.001",
                )
            rows.append(own)
        return rows if metric in COMPARED else [row[:2] for row in rows]


def _over(repeats: Sequence[Results], level: str, metric: str) -> dict[str, float]:
    """The repeats test the same patients, so their intervals are averaged and do not shrink."""
    found = [each.metrics[level][metric] for each in repeats]
    ends = {key: np.array([own[key] for own in found], float) for key in ("value", "low", "high")}
    deviation = ends["value"].std(ddof=1) if len(found) > 1 else np.nan
    return {key: own.mean() for key, own in ends.items()} | {"sd": deviation, "repeats": len(found)}


def _check_same_folds(results: Repeats) -> None:
    def rows(of: Results, *further: str) -> set[tuple[object, ...]]:
        return set(of.slices[[*_SAME, *further]].itertuples(index=False))

    baseline = next(iter(results.values()))
    for name, repeats in results.items():
        for own, base in zip(repeats, baseline, strict=True):
            if rows(own, "fold") != rows(base, "fold") or rows(own) != rows(baseline[0]):
                raise CovnetError(
                    f"The variant {name!r} was scored on other slices, labels or folds than the "
                    "first. If the data has changed, start a new ablation."
                )
