"""The folder of an adapted model, which other commands take as they take a run."""

from dataclasses import asdict, replace

import numpy as np
import pandas as pd

from covnet.commands.other_data import OtherData, write_refused
from covnet.config.merging import write_config
from covnet.config.stored import stored_config
from covnet.data.cohort import SPLIT_COLUMNS, Cohort
from covnet.data.patients.roster import Roster
from covnet.data.splits import HELD_OUT
from covnet.evaluation.results import Results, read_appendix
from covnet.inference.checkpoints import checkpoint_of
from covnet.inference.predictor import Predictor
from covnet.runs.digests import current_sources
from covnet.storage.cache import digest
from covnet.storage.checkpoint import write_checkpoint
from covnet.storage.ownership import TRAINING_SET, training_key
from covnet.storage.run_folder import RunFolder
from covnet.storage.tables import write_csv


def write_adapted(
    folder: RunFolder,
    model: Predictor,
    data: OtherData,
    before: Results,
    after: Results,
    local: Cohort,
) -> None:
    """Write an adapted model, after all that tells whom it has seen, and last its results.

    Args:
        folder: Where to.
        model: The adapted model.
        data: All of the local data.
        before: The results of the earlier model on the local patients.
        after: The results from their folds.
        local: The patients that the model was adapted on.
    """
    is_local = data.cohort.table["patient"].isin(local.table["patient"])
    tested, seen = (pd.Series(np.where(is_local, part, HELD_OUT)) for part in ("test", "train"))
    about = data.about(after, tested)
    training = read_appendix(data.run.results.path).training if data.run else ""
    after = replace(
        after,
        about=after.about | about | {"adaptations": list(map(asdict, model.adaptations))},
        appendix=replace(after.appendix, training=training),
    )
    after = data.settings.reporting.completed(after, model, local)
    replace(before, about=before.about | about).write(folder.before.path, pages=False)
    write_refused(folder.path, data.refused)
    split = data.cohort.with_parts(seen)
    _write_sources(folder, model, data, split)
    write_checkpoint(checkpoint_of(model) | {TRAINING_SET: training_key(split.table)}, folder.best)
    after.write(folder.path)


def _write_sources(folder: RunFolder, model: Predictor, data: OtherData, split: Cohort) -> None:
    """Write the settings, and the patients of this adaptation and of the earlier model."""
    config = data.settings.config
    if data.run is not None:  # `export` finds the licences of the weights through these settings.
        config = config | {"model": stored_config(data.run.config, only=("model",))["model"]}
    write_config(folder.config, config)
    write_csv(folder.split, split.table[SPLIT_COLUMNS])
    Roster.of(split).write(folder.roster)
    sources = current_sources(data.settings, None, split)
    last = model.adaptations[-1]
    asked = digest(last.earlier["weights"], last.target)
    replace(
        sources,
        learnt_from=sources.learnt_from | {"the earlier model or the target": asked},
        inherited=data.exposure.keep_in(folder),
        is_verified=data.is_verified,
    ).write(folder)
