"""Which patients a model has seen, in its own run or through the weights that it started from."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

import pandas as pd
import yaml

from covnet.compat.rosters import rebuilt_roster
from covnet.compat.settings import weights_named
from covnet.data.cohort import Cohort
from covnet.data.needs import Needs
from covnet.data.patients.overlap import Overlap, returning_patients
from covnet.data.patients.roster import Roster
from covnet.models.weights import is_covnets
from covnet.process import ranks
from covnet.runs.sources import Sources
from covnet.storage.cache import digest
from covnet.storage.ownership import run_of
from covnet.storage.run_folder import RunFolder, read_stored
from covnet.storage.tables import read_csv, write_csv

_COLUMNS = ["path", "slice", "scan", "patient", "part", "fingerprint"]


@dataclass(frozen=True)
class TrainingSet:
    """The slices that some weights were trained or validated on, and how to know their patients."""

    rows: pd.DataFrame
    roster: Roster

    @staticmethod
    def rows_in(split: pd.DataFrame) -> pd.DataFrame:
        """Return the rows of a split that a model has seen."""
        seen = split.loc[split["part"].isin(["train", "val"]), _COLUMNS]
        return seen.drop_duplicates(["path", "slice"])

    @cached_property
    def key(self) -> str:
        """A name for its files."""
        return digest(self.rows["fingerprint"].tolist(), self.rows["patient"].tolist())


@dataclass(frozen=True)
class Exposure:
    """Everyone whom any part of a model has seen.

    Attributes:
        sets: The training sets that are known.
        is_complete: Whether there are no others.
    """

    sets: tuple[TrainingSet, ...] = ()
    is_complete: bool = True

    @classmethod
    def joined(cls, exposures: Iterable["Exposure"]) -> Self:
        """Return the exposure of a model with several parts."""
        exposures = list(exposures)
        sets = {one.key: one for exposure in exposures for one in exposure.sets}
        return cls(tuple(sets.values()), all(exposure.is_complete for exposure in exposures))

    @classmethod
    def of_cohort(cls, cohort: Cohort) -> Self:
        """Return the exposure of a model that is about to be trained on a cohort."""
        return cls((TrainingSet(TrainingSet.rows_in(cohort.table), Roster.of(cohort)),))

    @classmethod
    def of_weights(cls, weights: str, needs: Needs) -> Self:
        """Return the exposure of the weights in a file or a run.

        A plain state dict stands for a library's download, which has seen no patient. A covnet
        checkpoint outside its run has seen patients, and nothing tells which.
        """
        if not (path := Path(weights).expanduser()).exists():
            return cls(is_complete=False)
        return cls.of_run(run_of(path), needs) if is_covnets(weights) else cls()

    @classmethod
    def of_run(cls, run: RunFolder | None, needs: Needs) -> Self:
        """Return the exposure of a run, or of all folds of a cross-validation."""
        if run is None:
            return cls(is_complete=False)
        folds = run.folds or [run]
        rows = TrainingSet.rows_in(pd.concat([read_csv(fold.split) for fold in folds]))
        roster = (
            Roster.read(run.roster) if run.roster.exists() else rebuilt_roster(run, rows, needs)
        )
        inherited = (cls._inherited_by(fold, needs) for fold in folds)
        return cls.joined([cls((TrainingSet(rows, roster),)), *inherited])

    @classmethod
    def _inherited_by(cls, run: RunFolder, needs: Needs) -> Self:
        if (sources := Sources.read(run)) is None:
            named = weights_named(read_stored(run.config, yaml.safe_load))
            return cls.joined(cls.of_weights(weights, needs) for weights in named)
        files = [_files(run, key) for key in sources.inherited if key is not None]
        sets = tuple(
            TrainingSet(read_csv(rows), Roster.read(roster))
            for rows, roster in files
            if rows.exists() and roster.exists()
        )
        return cls(sets, len(sets) == len(sources.inherited))

    def keep_in(self, run: RunFolder) -> list[str | None]:
        """Copy the training sets into a run that inherits them, and return what it must record."""
        for training_set in self.sets:
            rows, roster = _files(run, training_set.key)
            if not roster.exists():
                write_csv(rows, training_set.rows)
                training_set.roster.write(roster)
        return [*(training_set.key for training_set in self.sets), *[None] * (not self.is_complete)]

    def overlap(self, cohort: Cohort) -> Overlap:
        """Return the patients of a cohort who have been seen, and whether the others are new."""
        overlaps = [returning_patients(cohort, one.rows, one.roster) for one in self.sets]
        return Overlap(
            {patient for overlap in overlaps for patient in overlap.patients},
            self.is_complete and all(overlap.is_settled for overlap in overlaps),
        )

    def check_test_set(self, cohort: Cohort, *, by_patient: bool, is_fold: bool) -> bool:
        """Refuse a new run that would test anyone who has been seen, and say whether that is sure.

        Args:
            cohort: The new run's cohort.
            by_patient: Whether its split keeps patients apart. If not, only slices are compared.
            is_fold: Whether it is one fold of many, which test its other patients.
        """
        if not self.sets:
            return self.is_complete
        table = cohort.table
        tested = table[table["part"].isin(["train", "val", "test"] if is_fold else ["test"])]
        if by_patient:
            patients, is_settled = ranks.on_first_patiently(lambda: self.overlap(cohort))
            count, unit = len(patients & set(tested["patient"])), "patient(s)"
        else:
            seen = pd.concat([training_set.rows["fingerprint"] for training_set in self.sets])
            count, unit = int(tested["fingerprint"].isin(seen).sum()), "slice(s)"
            is_settled = self.is_complete
        if count:
            ranks.fail(
                f"The weights that this model starts from were trained on {count:,} {unit} that "
                "this run would test. Start from a run on other patients, or train one fold from "
                "a run with the same data, fold and data.seed."
            )
        return is_settled


def _files(run: RunFolder, key: str) -> tuple[Path, Path]:
    name = Path(key).name
    return run.inherited / f"{name}.csv", run.inherited / f"{name}.zip"
