"""Keeping a run's roster, and telling by it which patients of other data are not new."""

import logging

import pandas as pd

from covnet import ranks
from covnet.config.settings import Settings
from covnet.config.stored import stored_config
from covnet.data.cohort import Cohort
from covnet.data.needs import Needs
from covnet.data.patients.overlap import Overlap, returning_patients
from covnet.data.patients.roster import Roster
from covnet.errors import CovnetError
from covnet.storage.run_folder import RunFolder
from covnet.storage.tables import read_csv

log = logging.getLogger(__name__)


def keep_roster(run: RunFolder, cohort: Cohort) -> None:
    """Write a run's roster, unless a fold has written it, or the run is a stage of another."""
    if run.path.name.startswith("stage-") and run.parent.split.exists():
        return
    others = (fold for fold in run.parent.fold_folders.values() if run.is_fold)
    is_in_use = any(each.best.exists() for each in (run, *others))
    if not (is_in_use and run.roster.exists()):
        Roster.of(cohort).write(run.roster)


def overlap_with(new: Cohort, run: RunFolder | None, needs: Needs) -> Overlap:
    """Return the patients of other data that any fold of a run has trained or validated on."""
    if run is None:
        return Overlap(set(), is_settled=False)
    splits = pd.concat([read_csv(each.split) for each in run.folds or [run]])
    trained = splits[splits["part"].isin(["train", "val"])].drop_duplicates(["path", "slice"])
    roster = Roster.read(run.roster) if run.roster.exists() else _rebuilt(run, trained, needs)
    return ranks.on_first_patiently(lambda: returning_patients(new, trained, roster))


def _rebuilt(run: RunFolder, trained: pd.DataFrame, needs: Needs) -> Roster:
    """Make the roster that runs of formats 1 and 2 lack, from what is left of their data."""
    config = stored_config(run.config, only=("data",))
    config["data"] |= {"numbered_within": config["data"].get("numbered_within") or "all"}
    try:
        if not (data := Settings([config]).data).location.is_dir():
            raise CovnetError(f"There is no folder {data.location}.")
        now = data.read(needs)
    except CovnetError as error:
        log.info("The run has no roster, and its data cannot be read. %s", error)
        return Roster.of_split(trained)
    kept = trained[trained["fingerprint"].isin(now.table["fingerprint"])]
    found, ids = Roster.of(now.following(kept)), Roster.of_split(trained).ids
    return Roster(found.owners, ids | found.ids, found.salt, found.images)
