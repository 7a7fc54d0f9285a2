"""The roster that runs of formats 1 and 2 lack."""

import logging

import pandas as pd

from covnet.config.settings import Settings
from covnet.config.stored import stored_config
from covnet.data.needs import Needs
from covnet.data.patients.roster import Roster
from covnet.errors import CovnetError
from covnet.storage.run_folder import RunFolder

log = logging.getLogger(__name__)


def rebuilt_roster(run: RunFolder, trained: pd.DataFrame, needs: Needs) -> Roster:
    """Make a run's roster from what is left of its data.

    Args:
        run: The run.
        trained: The training and validation rows of its split.
        needs: How the data is read.
    """
    config = stored_config(run.config, only=("data",))
    config["data"] |= {"numbered_within": config["data"].get("numbered_within") or "all"}
    try:
        if not (data := Settings([config], is_stored=True).data).location.is_dir():
            raise CovnetError(f"There is no folder {data.location}.")
        cohort = data.read(needs)
    except CovnetError as error:
        log.info("The run has no roster, and its data cannot be read. %s", error)
        return Roster.of_split(trained)
    remaining = trained[trained["fingerprint"].isin(cohort.table["fingerprint"])]
    roster = Roster.of(cohort.following(remaining))
    ids = Roster.of_split(trained).ids | roster.ids
    return Roster(roster.owners, ids, roster.salt, roster.images)
