"""`covnet crossval`."""

import logging
from collections.abc import Callable
from functools import partial
from itertools import count
from pathlib import Path
from statistics import fmean

import pandas as pd

from covnet.config.merging import Config, Overrides, Source, read_config, write_config
from covnet.config.settings import Settings
from covnet.config.stored import require_settings
from covnet.data.changes import require_columns
from covnet.data.items import Listing
from covnet.data.siblings import NoSuchFoldError
from covnet.errors import CovnetError
from covnet.evaluation.results import Results
from covnet.process import ranks
from covnet.runs.banner import saying_once
from covnet.runs.progress import is_outdated
from covnet.runs.run import run
from covnet.runs.sources import check_agreement
from covnet.runs.training import begin
from covnet.storage.checkpoint import read_history
from covnet.storage.coverage import SLICE
from covnet.storage.run_folder import RunFolder
from covnet.storage.tables import read_csv
from covnet.training.history import best_record
from covnet.training.tracking import RunLogger, log_results, tracked

log = logging.getLogger(__name__)

WAIT_SECONDS = 600  # This is how long a task of an array job waits for another.


def crossval(*configs: Source, overrides: Overrides = ()) -> Path:
    """Train a run per fold, so that every patient is tested once, and join the results.

    With `data.fold` and `run_dir` set, only that fold is trained, as one task of an array job. The
    task that finishes last joins them all.

    Args:
        *configs: Recipes and overlays, as names, paths or dicts. Later ones win.
        overrides: Settings by dotted key, which win over all configs.

    Returns:
        The cross-validation's folder.
    """
    settings = Settings(configs, overrides)
    folder, requeued = begin(settings)
    only, common = settings.data.fold, with_fold(settings.config, None)
    if only is not None and settings.run_dir is None:
        ranks.fail("One fold of a cross-validation needs --run_dir, the folder that all share.")
    most = settings.data.fold_count
    if only is not None and only >= most:
        ranks.fail(f"data.fold is {only}, and there are {most} folds. Folds count from 0.")
    lay_out(folder, common, most, again=only is not None or requeued)
    try:
        run_folds(folder, only, partial(with_fold, common), settings.data.found)
    except CovnetError:
        if only is None and ranks.rank() == 0:
            folder.discard_if_unused()
        raise
    return folder.path


def lay_out(folder: RunFolder, config: Config, folds: int, *, again: bool) -> None:
    """Write each fold's settings into an empty folder, or with `again` find the same ones there."""

    def write() -> None:
        if again and folder.is_crossval and folder.config.exists():
            require_settings(folder.config, config)
        else:
            folder.require_empty()
            for fold in range(folds):
                write_config(folder.fold(fold).config, with_fold(config, fold))
            write_config(folder.config, config)

    with folder.locked(WAIT_SECONDS):
        ranks.on_first(write)


def with_fold(config: Config, fold: int | None) -> Config:
    """Return the settings of one fold, or with None those of the whole cross-validation."""
    return config | {"data": config["data"] | {"fold": fold}}


@saying_once()
def run_folds(
    folder: RunFolder,
    only: int | None,
    config_of: Callable[[int], Config],
    listing: Listing | None = None,
) -> None:
    """Take folds to their end, up to the last that there is, and join all that have finished.

    Args:
        folder: The cross-validation.
        only: The one fold to train, if not all.
        config_of: Gives a fold's settings.
        listing: The data's listing, if it has been made.
    """
    settings = None
    for number in count() if only is None else [only]:
        fold = folder.fold(number)
        if ranks.on_first(partial(_is_past_last, folder, number)):
            break
        settings = Settings([config_of(number)], is_stored=True)
        if listing is not None:  # Making a listing can take minutes.
            settings.data.found = listing
        try:
            run(settings, fold)
            listing = settings.data.found
        except NoSuchFoldError as error:
            log.info("%s", error)
            break
    with folder.locked(WAIT_SECONDS):
        ranks.on_first(lambda: _join(folder, settings, is_one_task=only is not None))


def _is_past_last(folder: RunFolder, number: int) -> bool:
    """Say whether a fold is not needed. By group, folds go on until everyone is tested."""
    data = read_config(folder.config)["data"]
    if not data.get("group"):
        return bool(number >= data["folds"])
    return not folder.fold(number).has_begun and folder.gap() is None


def _join(folder: RunFolder, settings: Settings | None, *, is_one_task: bool) -> None:
    """Write the results over all folds, if all have theirs and these cover everyone once."""
    folds = [fold for fold in folder.fold_folders.values() if fold.has_begun]
    tested = all(fold.metrics.exists() for fold in folds)
    scored = [fold if tested else fold.validation for fold in folds]
    target = folder if tested else folder.validation
    pairs = zip(folds, scored, strict=True)
    if any(not part.metrics.exists() or is_outdated(fold, part) for fold, part in pairs):
        log.info("No pooled results yet. --resume %s finishes every fold.", folder.path)
        return
    gap = folder.gap()
    if gap and is_one_task:
        log.info("No pooled results yet, as %s. --resume %s trains the rest.", gap, folder.path)
        target.discard_results()
        return
    results = [Results.read(part.path) for part in scored]
    if fault := gap or _misfit(folds, results, "test" if tested else "val"):
        target.discard_results()
        raise CovnetError(
            f"The folds in {folder.path} cannot be pooled: {fault}. They were split differently, "
            "so the data or a fold's files have changed. Start a new cross-validation."
        )
    check_agreement(folds)
    (pooled := Results.joined(results)).write(target.path)
    if settings is not None:
        with tracked(settings.tracking, folder, with_fold(settings.config, None)) as tracker:
            log_results(tracker, pooled, pictures=False)
            log_best_loss(tracker, folds, settings)
    for fold in folder.fold_folders.values():
        fold.discard_if_unused()


def log_best_loss(tracker: RunLogger | None, folds: list[RunFolder], settings: Settings) -> None:
    """Log the mean over some folds of their `val/best_loss`, by which a sweep ranks its trials."""
    if tracker is None:
        return
    monitor = settings.model["optimizer"].monitor
    best = [best_record(read_history(fold.best), monitor) for fold in folds]
    if all("val/loss" in record for record in best):
        tracker.log_metrics({"val/best_loss": fmean(record["val/loss"] for record in best)}, 0)


def _misfit(folds: list[RunFolder], results: list[Results], part: str) -> str | None:
    """Say how folds differ in their cohort, or how results differ from their fold's split."""
    cohorts = []
    for fold, result in zip(folds, results, strict=True):
        split = require_columns(read_csv(fold.split))
        due = set(split.loc[split["part"] == part, SLICE].itertuples(index=False))
        scored = set(result.slices[SLICE].itertuples(index=False))
        unscored = result.about.get("unscored", 0)  # trainer.limit_test_batches leaves some.
        if not (scored <= due and len(result.slices) == len(scored) == len(due) - unscored):
            return f"the results of {fold.path.name} are not those of its {part} set"
        cohorts.append(split)
    rows = pd.concat(cohorts)
    versions = rows.groupby(SLICE)[["patient", "label", "fingerprint"]].nunique()
    if len(differing := versions.index[versions.max(axis=1) > 1]):
        return f"they differ in the patient, label or pixels of {differing[0][0]}"
    files = pd.concat([split["path"].drop_duplicates() for split in cohorts]).value_counts()
    return None if files.min() == len(folds) else f"only some of them have {files.idxmin()}"
