"""A model's predictions on some data, with the metrics that follow from them."""

import json
from dataclasses import asdict, dataclass, field, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd

from covnet.compat.results import upgraded_predictions
from covnet.errors import CovnetError
from covnet.evaluation.classification import by_class, measure
from covnet.evaluation.flow import FlowCounter, Kind
from covnet.evaluation.grouping import categories_of
from covnet.evaluation.intervals import Metric, undefined
from covnet.evaluation.levels import fold_numbers, patient_table, scan_table
from covnet.evaluation.mask_metrics import mean_dice, pooled_overlap, scan_counts
from covnet.evaluation.model_use import ModelUse
from covnet.evaluation.predictions import Predictions
from covnet.evaluation.report.appendix import Appendix
from covnet.evaluation.report.page import write_cases, write_report
from covnet.evaluation.small_cells import HIDDEN, divide, public
from covnet.evaluation.subgroups import by_subgroup, patient_values
from covnet.evaluation.summary import is_by_group
from covnet.inference.decision import Decision, Level
from covnet.storage.atomic import write_text
from covnet.storage.run_folder import METRICS
from covnet.storage.tables import read_csv, write_csv

_SLICES, _SCANS, _APPENDIX = "predictions.csv", "scans.csv", "report.json"
_MEASURED = ("counts", "patients_by_class", "patient", "scan", "slice")
_DERIVED = (*_MEASURED, "by_class", "by_group", "by_subgroup", "shortcuts", "shortcuts_on_test_set")
_OF_ONE_FOLD = ("fold", "group", "hidden_test_group", "decision", "best_epoch", *_MEASURED)


@dataclass
class Results:
    """Predictions and how they came about.

    Attributes:
        about: The head of `metrics.json`: task, dataset, protocol, classes, cohort flow and so on.
        slices: A row per slice.
        appendix: What the report shows beyond the predictions.
        uses: What each of the networks that made the predictions uses.
    """

    about: dict[str, Any]
    slices: pd.DataFrame
    appendix: Appendix = field(default_factory=Appendix)
    uses: list[ModelUse] = field(default_factory=list)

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

    @property
    def only_folds_vary(self) -> bool:
        """Whether this is a cross-validation of a fitted head, whose folds are drawn at random."""
        return "folds" in self.about and not (is_by_group(self.about) or self.appendix.histories)

    @cached_property
    def metrics(self) -> dict[str, Any]:
        """The contents of `metrics.json`, which is for the owner of the data."""
        if self.about["task"] == "segmentation":
            return {**self.about, **self._measured(), "by_group": self._by_group()}
        classes, appendix = self.about["classes"], self.appendix
        return {
            **self.about,
            **self._measured(),
            "shortcuts": {f["check"]: f["auc"] for f in appendix.findings if "auc" in f},
            "shortcuts_on_test_set": {
                name: measure(Predictions(pd.DataFrame(rows), classes), ["auc"])["auc"]
                for name, rows in appendix.shortcut_predictions.items()
            },
            "by_class": {level: by_class(table, classes) for level, table in self._levels.items()},
            "by_group": self._by_group(),
            "by_subgroup": {
                column: self._by_subgroup(column) for column in self.about.get("subgroups", [])
            },
        }

    @cached_property
    def public(self) -> dict[str, Any]:
        """The metrics as they may leave the owner of the data, without any small cell."""
        return public(self.metrics)

    @property
    def _levels(self) -> dict[Level, pd.DataFrame]:
        return {"patient": self.patients, "scan": self.scans, "slice": self.slices}

    def _measured(self) -> dict[str, Any]:
        """Return the counts, and the metrics at each level."""
        patients = self.slices["patient"].nunique()
        counts = {"slices": len(self.slices), "scans": len(self.scans), "patients": patients}
        if self.about["task"] == "segmentation":
            by_slice = pooled_overlap(self.slices) | mean_dice(self.slices)
            return {"counts": counts, "slice": by_slice, "scan": mean_dice(self.scans)}
        by_label = self.patients.groupby("label")["patient"].nunique()
        return {
            "counts": counts,
            "patients_by_class": {n: int(by_label.get(n, 0)) for n in self.about["classes"]},
            **{level: self._of_level(table, level) for level, table in self._levels.items()},
        }

    def _by_group(self) -> dict[str, Any]:
        """Return the results of the groups that were left out in turn, as far as may be told."""
        names = [fold.get("group") for fold in self.about.get("folds", [])]
        if not any(names):
            return {}
        scans = self.scans.assign(label=self.scans.get("label", ""))
        folds = scans["scan"].map(self.slices.groupby("scan")["fold"].first())
        groups = {}
        for group in divide(scans, categories_of(folds.map(names.__getitem__))):
            rows = self.slices[self.slices["scan"].isin(scans["scan"][group.members])]
            measured = replace(self, slices=rows.reset_index(drop=True))._measured()
            size = measured.pop("counts")["patients"]
            measured.pop("patients_by_class", None)
            if not group.by_class:
                measured = {k: dict.fromkeys(v, undefined(HIDDEN)) for k, v in measured.items()}
            groups[group.name] = {"patients": size, **measured}
        return groups

    def _by_subgroup(self, column: str) -> dict[str, Any]:
        # Two tables of one column could hide different cells, and so give each other's away.
        if column == self.about.get("group_column") and "folds" in self.about:
            groups = self._by_group().items()
            return {name: {"patients": g["patients"], **g["patient"]} for name, g in groups}
        return by_subgroup(self._patients_with(column), column, self.about["classes"])

    def _patients_with(self, column: str) -> pd.DataFrame:
        """Give each patient the value that the cohort's characteristics count them under."""
        values = patient_values(self.scans, self.scans[column])
        return self.patients.assign(**{column: self.patients["patient"].map(values)})

    def _of_level(self, table: pd.DataFrame, level: Level) -> dict[str, Metric]:
        # Each fold's rows keep the cuts of its own validation set.
        cuts = [rule.cuts(level) for rule in self._decisions]
        row_cuts = [cuts[fold] for fold in fold_numbers(table)]
        return measure(Predictions(table, self.about["classes"], row_cuts, self._is_ordered))

    def write(self, folder: Path, *, pages: bool = True) -> None:
        """Write the tables and the report, and last `metrics.json`, which marks a finished run.

        Args:
            folder: Where to.
            pages: Without this, only what `read` needs is written.
        """
        appendix, is_classifier = self.appendix, self.about["task"] == "classification"
        write_csv(folder / _SLICES, self.slices)
        write_text(folder / _APPENDIX, json.dumps(asdict(appendix) | {"uses": self.uses}) + "\n")
        if pages:
            write_csv(folder / _SCANS, self.scans)
            if is_classifier:
                write_csv(folder / "patients.csv", self.patients)
            patients = self.patients if is_classifier else None
            write_report(folder, self.public, patients, appendix, self.uses)
            title = self.about["dataset"]
            write_cases(folder, title, appendix.findings, appendix.copies, appendix.mistakes)
        write_text(folder / METRICS, json.dumps(self.metrics, indent=2, allow_nan=False) + "\n")

    @classmethod
    def read(cls, folder: Path) -> "Results":
        """Read what `write` wrote."""
        about = {k: v for k, v in read_metrics(folder).items() if k not in _DERIVED}
        slices = upgraded_predictions(read_csv(folder / _SLICES, about.get("columns", ())), about)
        return cls(about, slices, read_appendix(folder), _stored_appendix(folder).get("uses", []))

    @classmethod
    def joined(cls, folds: list["Results"]) -> "Results":
        """Join the test sets of a cross-validation, keeping each fold's own metrics."""
        about = {key: value for key, value in folds[0].about.items() if key not in _OF_ONE_FOLD}
        by_fold = [fold.about | fold._measured() for fold in folds]
        about["folds"] = [{k: fold[k] for k in _OF_ONE_FOLD if k in fold} for fold in by_fold]
        if any(fold.about.get("protocol") == "unverified" for fold in folds):
            about["protocol"] = "unverified"
        if unscored := sum(fold.about.get("unscored", 0) for fold in folds):
            about["unscored"] = unscored
        slices = pd.concat(
            [fold.slices.assign(fold=n) for n, fold in enumerate(folds)], ignore_index=True
        )
        is_validation = about.get("set") == "validation"
        if is_validation:  # unlike the folds' test sets, their validation sets overlap
            slices = slices.drop_duplicates(["path", "slice"], ignore_index=True)
        # A fold that an older release has scored has no flow.
        if flows := [fold.about["flow"] for fold in folds if "flow" in fold.about]:
            kind: Kind = "val" if is_validation else "test"
            about["flow"] = FlowCounter.of(about).joined(flows, slices, kind)
        appendix = Appendix.joined([fold.appendix for fold in folds])
        return cls(about, slices, appendix, [use for fold in folds for use in fold.uses])


def read_metrics(folder: Path) -> dict[str, Any]:
    """Return the contents of a folder's `metrics.json`."""
    return _read_json(folder / METRICS)


def read_appendix(folder: Path) -> Appendix:
    """Return a run's appendix. It is empty if the user has deleted the file for its images."""
    stored = _stored_appendix(folder)
    return Appendix(
        **{key.name: stored[key.name] for key in fields(Appendix) if key.name in stored}
    )


def _stored_appendix(folder: Path) -> dict[str, Any]:
    return _read_json(folder / _APPENDIX) if (folder / _APPENDIX).exists() else {}


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_text(encoding="utf-8")))
    except (OSError, ValueError, TypeError) as error:
        raise CovnetError(f"Cannot read {path}: {error}. Restore the run's file.") from error
