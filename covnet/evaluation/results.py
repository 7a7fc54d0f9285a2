"""A model's predictions on some data, with the figures that follow from them."""

import json
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd

from covnet.errors import CovnetError
from covnet.evaluation.figures import classification_figures
from covnet.evaluation.intervals import Figure
from covnet.evaluation.mask_metrics import mean_dice, pooled_overlap
from covnet.evaluation.operating_point import at_cuts
from covnet.evaluation.report.appendix import Appendix
from covnet.evaluation.report.page import run_page, write_cases
from covnet.storage.atomic import write_text
from covnet.storage.run_folder import METRICS
from covnet.storage.tables import read_csv, write_csv

_SLICES, _SCANS, _APPENDIX = "predictions.csv", "scans.csv", "report.json"
_DERIVED = ("counts", "slice", "scan")


@dataclass
class Results:
    """Predictions and how they came about.

    Attributes:
        about: The head of `metrics.json`: task, dataset, protocol, classes and so on.
        slices: A row per slice.
        scans: A row per scan.
        appendix: What the report shows beyond the predictions.
    """

    about: dict[str, Any]
    slices: pd.DataFrame
    scans: pd.DataFrame
    appendix: Appendix = field(default_factory=Appendix)

    @cached_property
    def metrics(self) -> dict[str, Any]:
        """The contents of `metrics.json`."""
        patients = self.slices["patient"].nunique()
        counts = {"slices": len(self.slices), "scans": len(self.scans), "patients": patients}
        if self.about["task"] == "segmentation":
            by_slice = pooled_overlap(self.slices) | mean_dice(self.slices)
            by_scan = mean_dice(self.scans)
        else:
            by_slice, by_scan = (
                self._figures(self.slices, "slice"),
                self._figures(self.scans, "scan"),
            )
        return {**self.about, "counts": counts, "slice": by_slice, "scan": by_scan}

    def _figures(self, table: pd.DataFrame, level: str) -> dict[str, Figure]:
        folds = self.about.get("folds") or [self.about | {"counts": {f"{level}s": len(table)}}]
        cuts = [  # each fold's rows keep the cuts of its own validation part
            fold.get("decision", {}).get(f"{level}_cuts")
            for fold in folds
            for _ in range(fold["counts"][f"{level}s"])
        ]
        classes = self.about["classes"]
        return classification_figures(table, classes) | at_cuts(table, classes, cuts)

    def write(self, folder: Path) -> None:
        """Write the tables and the report, and last `metrics.json`, which marks a finished run."""
        write_csv(folder / _SLICES, self.slices)
        write_csv(folder / _SCANS, self.scans)
        write_text(folder / _APPENDIX, json.dumps(asdict(self.appendix)) + "\n")
        write_text(folder / "report.html", run_page(self.metrics, self.slices, self.appendix))
        own = self.appendix
        write_cases(folder, self.about["dataset"], own.findings, own.copies, own.mistakes)
        write_text(folder / METRICS, json.dumps(self.metrics, indent=2, allow_nan=False) + "\n")

    @classmethod
    def read(cls, folder: Path) -> "Results":
        """Read what `write` wrote."""
        about = {k: v for k, v in _read_json(folder / METRICS).items() if k not in _DERIVED}
        tables = read_csv(folder / _SLICES), read_csv(folder / _SCANS)
        return cls(about, *tables, read_appendix(folder))

    @classmethod
    def joined(cls, folds: list["Results"]) -> "Results":
        """Join the test parts of a cross-validation, keeping each fold's own figures."""
        own = ("fold", "group", "decision", "best_epoch", *_DERIVED)
        about = {key: value for key, value in folds[0].about.items() if key not in own}
        about["folds"] = [{k: fold.metrics[k] for k in own if k in fold.metrics} for fold in folds]
        if unscored := sum(fold.about.get("unscored", 0) for fold in folds):
            about["unscored"] = unscored
        slices = pd.concat(
            [fold.slices.assign(fold=n) for n, fold in enumerate(folds)], ignore_index=True
        )
        scans = pd.concat(
            [fold.scans.assign(fold=n) for n, fold in enumerate(folds)], ignore_index=True
        )
        return cls(about, slices, scans, Appendix.joined([fold.appendix for fold in folds]))


def read_appendix(folder: Path) -> Appendix:
    """Return a run's appendix. Deleting it, for the pictures that it holds, leaves an empty one."""
    path = folder / _APPENDIX
    return Appendix(**_read_json(path)) if path.exists() else Appendix()


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_text(encoding="utf-8")))
    except (OSError, ValueError, TypeError) as error:
        raise CovnetError(f"Cannot read {path}: {error}. Restore the run's file.") from error
