"""Reading other data than a model was trained on, without the patients whom it has seen."""

import logging
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

import pandas as pd

from covnet.config.merging import Config, leaves, stack
from covnet.config.settings import Settings
from covnet.config.stored import stored_config
from covnet.data.cohort import Cohort
from covnet.data.exclusions import Exclusion
from covnet.data.intake import is_long
from covnet.data.open_slices import keep_open_slices
from covnet.data.tables.checks import check_subgroups, note_doubtful_values, without_unknown_values
from covnet.data.tables.classes import match_classes
from covnet.errors import listing
from covnet.evaluation.flow import FlowCounter, total_of
from covnet.evaluation.results import Results
from covnet.inference.predictor import Model, Predictor, needs_of
from covnet.inference.runtime import Runtime
from covnet.models.clinical import Clinical
from covnet.process import ranks
from covnet.runs.cohorts import check_segmenter
from covnet.runs.first_pass import prepare
from covnet.runs.overlap import Exposure
from covnet.storage.run_folder import RunFolder
from covnet.storage.tables import read_csv, write_csv
from covnet.training.launch import start

log = logging.getLogger(__name__)


def names_data(changes: Sequence[Config]) -> bool:
    """Say whether any of some overlays and overrides names a dataset."""
    return any(key == "data.name" for layer in changes for key, _ in leaves(layer))


def scoring_settings(run: RunFolder, *keys: str) -> Config:
    """Return what scoring needs of a run's settings. The rest may name code, and is not parsed."""
    return stored_config(run.config, only=("report", "trainer.precision", *keys))


@dataclass(frozen=True, eq=False)
class OtherData:
    """A dataset as a trained model takes it.

    Attributes:
        run: The model's own run, if it has one.
        settings: The settings of the data, the Trainer and the report.
        runtime: The device and precision.
        cohort: The slices of the patients who are new to the model, in the data's own parts.
        seen: The rows of the patients whom the model has seen.
        exposure: Everyone whom the model has seen.
        is_verified: Whether the patients of `cohort` are known to be new.
    """

    run: RunFolder | None
    settings: Settings
    runtime: Runtime
    cohort: Cohort
    seen: pd.DataFrame
    exposure: Exposure
    is_verified: bool

    @classmethod
    def read(
        cls,
        model: Model,
        run: RunFolder | None,
        changes: Sequence[Config],
        encoders: Sequence[Clinical] = (),
    ) -> Self:
        """Read the data that some overlays name.

        Args:
            model: The model.
            run: Its run, which knows its patients.
            changes: The overlays and overrides.
            encoders: Further clinical branches whose values each scan must have.
        """
        needs = needs_of(model)
        stored = scoring_settings(run, "data.batch_size") if run else {}
        fixed = {"data": {"canvas": asdict(needs.canvas), "group": None}}
        # Other data need not have the columns that the run's own subgroups came from.
        config = stack([stored, {"report.subgroups": []}, *changes, fixed])
        settings = Settings([{key: config[key] for key in ("data", "trainer", "report")}])
        runtime = start(settings.trainer)
        check_segmenter(model, settings.data)
        if isinstance(model, Predictor) and is_long(settings.data.found.items):
            match_classes(settings.data.label_names, model.classes)
            prepare(settings.data, needs, model, runtime)
        everyone = keep_open_slices(settings.data.read(needs), needs)
        exposure = Exposure.of_run(run, needs)
        known, is_verified = ranks.on_first_patiently(lambda: exposure.overlap(everyone))
        is_seen = everyone.table["patient"].isin(known)
        if is_seen.all():
            ranks.fail(
                f"The model was trained on all {len(known):,} patients of this data. Give it data "
                "with other patients."
            )
        cohort = everyone.select(~is_seen)
        if isinstance(model, Predictor):
            cohort = without_unknown_values(cohort, [*model.encoders, *encoders])
            note_doubtful_values(cohort, model.encoders)
            check_subgroups(cohort, settings.reporting.subgroups)
        data = cls(run, settings, runtime, cohort, everyone.table[is_seen], exposure, is_verified)
        if data.refused:
            lines = (f"{scan.path}: {scan.message}" for scan in data.refused)
            log.info("The model gives no answer for:%s", listing(lines))
        return data

    @property
    def refused(self) -> list[Exclusion]:
        """The scans to which the model gives no answer."""
        return [scan for scan in self.cohort.excluded if scan.reason.has_no_answer]

    def _protocol(self) -> str:
        """Say `external` only of data that was no part of the model's own study."""
        if not self.is_verified or self.run is None:
            return "unverified"
        split = read_csv((self.run.folds or [self.run])[0].split, only=["fingerprint"])
        is_own = self.cohort.table["fingerprint"].isin(split["fingerprint"]).all()
        return "patient" if is_own else "external"

    def about(self, results: Results, parts: pd.Series | None = None) -> dict[str, Any]:
        """Return what `metrics.json` says of this data: its protocol and who was left out.

        Args:
            results: The results on the cohort.
            parts: Each row's part, unless all rows are tested.
        """
        tables = [self.cohort.with_parts(parts).table, self.seen.assign(part="seen")]
        table = pd.concat(tables, ignore_index=True)
        flow = FlowCounter.of(results.about).flow(table, self.cohort.excluded, results.slices)
        return {
            "protocol": self._protocol(),
            "flow": flow,
            "left_out": len(self.seen),
            "known_patients": int(self.seen["patient"].nunique()),
            "refused": sum(total_of({"flow": flow}, "no_answer")["scans"].values()),
        }


def write_refused(folder: Path, refused: Sequence[Exclusion]) -> None:
    """Write `refused.csv`, if any scan got no answer."""
    if refused:
        rows = [(scan.path, scan.message) for scan in refused]
        write_csv(folder / "refused.csv", pd.DataFrame(rows, columns=["path", "reason"]))
