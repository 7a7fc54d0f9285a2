"""A model's predictions on some data, with the metrics that follow from them."""

import json
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from covnet.data.labelling import is_inferred
from covnet.errors import CovnetError
from covnet.evaluation.classification import classification_metrics
from covnet.evaluation.intervals import Metric
from covnet.evaluation.levels import by_class, of_grades, patient_table, scan_table
from covnet.evaluation.mask_metrics import mean_dice, pooled_overlap, scan_counts
from covnet.evaluation.operating_point import at_cuts
from covnet.evaluation.report.appendix import Appendix
from covnet.evaluation.report.curves import charts, learning_chart
from covnet.evaluation.report.page import run_page, write_cases
from covnet.evaluation.report.paper import write_paper
from covnet.evaluation.report.plots import as_svg
from covnet.evaluation.subgroups import by_subgroup, patient_values
from covnet.inference.decision import Decision
from covnet.storage.atomic import write_text
from covnet.storage.run_folder import METRICS
from covnet.storage.tables import read_csv, write_csv

_SLICES, _SCANS, _APPENDIX = "predictions.csv", "scans.csv", "report.json"
_BY_FOLD = ("counts", "patient", "scan", "slice")
_DERIVED = (*_BY_FOLD, "patients_by_class", "by_class", "by_subgroup", "shortcuts")


@dataclass
class Results:
    """Predictions and how they came about.

    Attributes:
        about: The head of `metrics.json`: task, dataset, protocol, classes and so on.
        slices: A row per slice.
        appendix: What the report shows beyond the predictions.
    """

    about: dict[str, Any]
    slices: pd.DataFrame
    appendix: Appendix = field(default_factory=Appendix)

    @cached_property
    def scans(self) -> pd.DataFrame:
        """A row for each scan."""
        if self.about["task"] == "segmentation":
            return scan_counts(self.slices)
        classes, columns = self.about["classes"], self.about.get("columns", [])
        return scan_table(self.slices, classes, self._decisions, columns, ordered=self._is_ordered)

    @cached_property
    def patients(self) -> pd.DataFrame:
        """A row for each patient of a classifier's results."""
        classes = self.about["classes"]
        return patient_table(self.scans, classes, self._decisions, ordered=self._is_ordered)

    @cached_property
    def _decisions(self) -> list[Decision]:
        return [Decision.from_stored(f["decision"]) for f in self.about.get("folds", [self.about])]

    @property
    def _is_ordered(self) -> bool:
        return bool(self.about.get("ordered"))

    @cached_property
    def metrics(self) -> dict[str, Any]:
        """The contents of `metrics.json`."""
        patients = self.slices["patient"].nunique()
        counts = {"slices": len(self.slices), "scans": len(self.scans), "patients": patients}
        if self.about["task"] == "segmentation":
            by_slice = pooled_overlap(self.slices) | mean_dice(self.slices)
            return {
                **self.about,
                "counts": counts,
                "slice": by_slice,
                "scan": mean_dice(self.scans),
            }
        classes = self.about["classes"]
        tables = {"patient": self.patients, "scan": self.scans, "slice": self.slices}
        by_label = self.patients.groupby("label")["patient"].nunique()
        return {
            **self.about,
            "counts": counts,
            "patients_by_class": {name: int(by_label.get(name, 0)) for name in classes},
            "shortcuts": {f["check"]: f["auc"] for f in self.appendix.findings if "auc" in f},
            **{level: self._of_level(table, level) for level, table in tables.items()},
            "by_class": {level: by_class(table, classes) for level, table in tables.items()},
            "by_subgroup": {
                column: by_subgroup(self._patients_with(column), column, classes)
                for column in self.about.get("subgroups", [])
            },
        }

    def _patients_with(self, column: str) -> pd.DataFrame:
        """Give each patient the value that the cohort's characteristics count them under."""
        values = patient_values(self.scans, self.scans[column])
        return self.patients.assign(**{column: self.patients["patient"].map(values)})

    def _of_level(self, table: pd.DataFrame, level: str) -> dict[str, Metric]:
        # Each fold's rows keep the cuts of its own validation set.
        own = [rule.slice_cuts if level == "slice" else rule.scan_cuts for rule in self._decisions]
        classes, cuts = self.about["classes"], [own[n] for n in table.get("fold", [0] * len(table))]
        grades = of_grades(table, classes) if self._is_ordered else {}
        return classification_metrics(table, classes) | grades | at_cuts(table, classes, cuts)

    def write(self, folder: Path) -> None:
        """Write the tables and the report, and last `metrics.json`, which marks a finished run."""
        own, metrics = self.appendix, self.metrics
        write_csv(folder / _SLICES, self.slices)
        write_csv(folder / _SCANS, self.scans)
        write_text(folder / _APPENDIX, json.dumps(asdict(own)) + "\n")
        patients = self.patients if "patient" in metrics else None
        shown = {} if patients is None else charts(patients, metrics["classes"])
        if own.histories:
            shown["learning"] = learning_chart(own.histories)
        plots = {key: as_svg(key, chart) for key, chart in shown.items()}
        if patients is not None:
            write_csv(folder / "patients.csv", patients)
            write_paper(folder / "paper", metrics, own, plots)
        titles = {key: chart.title for key, chart in shown.items()}
        write_text(folder / "report.html", run_page(metrics, patients, own, plots, titles))
        write_cases(folder, self.about["dataset"], own.findings, own.copies, own.mistakes)
        write_text(folder / METRICS, json.dumps(metrics, indent=2, allow_nan=False) + "\n")

    @classmethod
    def read(cls, folder: Path) -> "Results":
        """Read what `write` wrote."""
        about = {k: v for k, v in _read_json(folder / METRICS).items() if k not in _DERIVED}
        slices = read_csv(folder / _SLICES, about.get("columns", ()))
        if "folds" in about and "fold" not in slices:  # format 1 tells it by the counts alone
            sizes = [fold["counts"]["slices"] for fold in about["folds"]]
            slices["fold"] = np.repeat(range(len(sizes)), sizes)
        # Formats 1 and 2 take an inferred group for one scan.
        slices["scan"] = slices["scan"].mask(is_inferred(slices["scan"]), slices["path"])
        return cls(about, slices, read_appendix(folder))

    @classmethod
    def joined(cls, folds: list["Results"]) -> "Results":
        """Join the test sets of a cross-validation, keeping each fold's own metrics."""
        own = ("fold", "group", "decision", "best_epoch", *_BY_FOLD)
        about = {key: value for key, value in folds[0].about.items() if key not in own}
        about["folds"] = [{k: fold.metrics[k] for k in own if k in fold.metrics} for fold in folds]
        if unscored := sum(fold.about.get("unscored", 0) for fold in folds):
            about["unscored"] = unscored
        slices = pd.concat(
            [fold.slices.assign(fold=n) for n, fold in enumerate(folds)], ignore_index=True
        )
        if about.get("set") == "validation":  # unlike their test sets, these overlap
            slices = slices.drop_duplicates(["path", "slice"], ignore_index=True)
        return cls(about, slices, Appendix.joined([fold.appendix for fold in folds]))


def read_appendix(folder: Path) -> Appendix:
    """Return a run's appendix. Deleting it, for the images that it holds, leaves an empty one."""
    path = folder / _APPENDIX
    return Appendix(**_read_json(path)) if path.exists() else Appendix()


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_text(encoding="utf-8")))
    except (OSError, ValueError, TypeError) as error:
        raise CovnetError(f"Cannot read {path}: {error}. Restore the run's file.") from error
