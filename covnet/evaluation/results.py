"""A model's predictions on some data, with the figures that follow from them."""

import json
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd

from covnet.evaluation.mask_metrics import mean_dice, pooled_overlap
from covnet.evaluation.metrics import classification_metrics
from covnet.evaluation.report import render_report
from covnet.storage.atomic import write_text
from covnet.storage.tables import read_csv, write_csv

METRICS = "metrics.json"
_SLICES, _SCANS = "predictions.csv", "scans.csv"
_DERIVED = ("counts", "slice", "scan")


@dataclass
class Results:
    """Predictions and how they came about.

    Attributes:
        about: The head of `metrics.json`: task, dataset, protocol, classes and so on.
        slices: A row per slice.
        scans: A row per scan.
        history: A record per training epoch, for the learning curves.
    """

    about: dict[str, Any]
    slices: pd.DataFrame
    scans: pd.DataFrame
    history: list[dict[str, float]] = field(default_factory=list)

    @cached_property
    def metrics(self) -> dict[str, Any]:
        """The contents of `metrics.json`."""
        patients = self.slices["patient"].nunique()
        counts = {"slices": len(self.slices), "scans": len(self.scans), "patients": patients}
        if self.about["task"] == "segmentation":
            by_slice = pooled_overlap(self.slices) | mean_dice(self.slices)
            by_scan = mean_dice(self.scans)
        else:
            by_slice = classification_metrics(self.slices, self.about["classes"])
            by_scan = classification_metrics(self.scans, self.about["classes"])
        return {**self.about, "counts": counts, "slice": by_slice, "scan": by_scan}

    def write(self, folder: Path) -> None:
        """Write the tables and the report, and last `metrics.json`, which marks a finished run."""
        write_csv(folder / _SLICES, self.slices)
        write_csv(folder / _SCANS, self.scans)
        write_text(folder / "report.html", render_report(self.metrics, self.slices, self.history))
        write_text(folder / METRICS, json.dumps(self.metrics, indent=2, allow_nan=False) + "\n")

    @classmethod
    def read(cls, folder: Path) -> "Results":
        """Read what `write` wrote."""
        metrics = json.loads((folder / METRICS).read_text(encoding="utf-8"))
        about = {key: value for key, value in metrics.items() if key not in _DERIVED}
        return cls(about, read_csv(folder / _SLICES), read_csv(folder / _SCANS))

    @classmethod
    def pooled(cls, folds: list["Results"]) -> "Results":
        """Join the test parts of a cross-validation, keeping each fold's own figures."""
        own = ("fold", "decision", "best_epoch", *_DERIVED)
        about = {key: value for key, value in folds[0].about.items() if key not in own}
        about["folds"] = [{k: fold.metrics[k] for k in own if k in fold.metrics} for fold in folds]
        slices = pd.concat([fold.slices for fold in folds], ignore_index=True)
        return cls(about, slices, pd.concat([fold.scans for fold in folds], ignore_index=True))
