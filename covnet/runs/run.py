"""One run, from its settings to its report. Training, resuming and each fold all come here."""

import logging
from dataclasses import replace
from typing import Any

import pandas as pd
import torch
from pytorch_lightning import Trainer
from pytorch_lightning.utilities.exceptions import SIGTERMException

from covnet import ranks
from covnet.config.merging import write_config
from covnet.config.settings import Settings
from covnet.data.cohort import SPLIT_COLUMNS, Cohort
from covnet.data.splits import part_sizes
from covnet.errors import CovnetError
from covnet.evaluation.report.appendix import Appendix
from covnet.evaluation.results import Results
from covnet.evaluation.scoring import limited, score
from covnet.inference.checkpoints import read_model
from covnet.inference.predictor import Predictor
from covnet.inference.runtime import Runtime
from covnet.runs.banner import announce
from covnet.runs.overlap import keep_roster
from covnet.runs.progress import (
    can_continue,
    discard_stale_results,
    is_finished,
    sibling_splits,
)
from covnet.runs.stages import Preliminaries
from covnet.runs.tasks import make_task, new_cohort
from covnet.storage.run_folder import RunFolder
from covnet.storage.tables import read_csv, write_csv
from covnet.training.callbacks import callbacks_for
from covnet.training.description import describe_training
from covnet.training.launch import listed, make_trainer, quiet_lightning, requeuing, start
from covnet.training.task import Task
from covnet.training.tracking import RunLogger, log_results, tracked

log = logging.getLogger(__name__)


def run(
    settings: Settings, folder: RunFolder, *, new: bool = False, split: pd.DataFrame | None = None
) -> None:
    """Take a run to its end, from wherever it stands. Bad input shows before anything is written.

    Args:
        settings: Its settings.
        folder: Where it lies, or will.
        new: Refuse a folder that holds anything.
        split: Another run's split of the same files, to follow in place of drawing one.
    """
    runtime = start(settings.trainer)
    with folder.locked(), requeuing(), torch.random.fork_rng(devices=[]):
        if new:
            ranks.on_first(folder.require_empty)
        resumed = ranks.on_first(lambda: can_continue(folder, settings.config))
        earlier = Preliminaries(settings, folder)
        trained = read_model(folder.last) if resumed else None
        task = make_task(settings, trained, earlier.stand_ins)
        trainer = _trainer(settings, task, runtime, folder)
        if resumed:
            cohort = settings.data.read(task.needs, read_csv(folder.split))
        else:
            earlier.check()
            settings.data.siblings = ranks.on_first(lambda: sibling_splits(folder, settings.config))
            cohort = new_cohort(settings, task, runtime, split, final=not earlier.stand_ins)
        if ranks.on_first(lambda: is_finished(folder, settings.config)):
            log.info("%s has already finished.", folder.path)
            return
        ranks.on_first(lambda: _open(folder, settings, None if resumed else cohort))
        if earlier.stand_ins and not resumed:
            for own_config, own_folder, own_split in earlier.runs(cohort):
                run(Settings([own_config]), own_folder, split=own_split)
            outline, task = task, make_task(settings, None, earlier.results)
            task.model.selector = outline.model.selector  # splitting has fitted it
        ranks.on_first_patiently(lambda: keep_roster(folder, cohort))
        announce(settings, task, cohort, runtime, folder)
        with _tracked(settings, runtime, folder) as tracker:
            # A fitted head has nothing to continue.
            if not (resumed and isinstance(trained, Predictor) and trained.network.is_fitted):
                _fit(trainer, task, settings, cohort, folder, tracker, resumed=resumed)
            results = _test(settings, task, cohort, runtime, folder)
            if results is not None:
                target = folder if settings.config["test"] else folder.validation
                ranks.on_first(lambda: results.write(target.path))
                if settings.config["test"]:
                    log_results(tracker, results, pictures=settings.tracking.pictures)


def _trainer(settings: Settings, task: Task, runtime: Runtime, folder: RunFolder) -> Trainer:
    options = settings.trainer
    if 0 in (options["max_epochs"], options["max_steps"]):
        ranks.fail("trainer.max_epochs and trainer.max_steps must be at least 1.")
    own = callbacks_for(task, runtime, folder, options)
    loggers = listed(options["logger"]) or False
    return make_trainer(options | own | {"logger": loggers, "default_root_dir": folder.path})


def _open(folder: RunFolder, settings: Settings, cohort: Cohort | None) -> None:
    discard_stale_results(folder, settings.config)
    write_config(folder.config, settings.config)
    if cohort is not None:
        write_csv(folder.split, cohort.table[SPLIT_COLUMNS])


def _tracked(settings: Settings, runtime: Runtime, folder: RunFolder) -> Any:
    config, tracking = settings.config, settings.tracking
    if settings.trainer["fast_dev_run"]:
        tracking = replace(tracking, mode="disabled")
    sent = config | {"trainer": config["trainer"] | {"precision": runtime.precision}}
    return tracked(tracking, folder, sent)


def _fit(
    trainer: Trainer,
    task: Task,
    settings: Settings,
    cohort: Cohort,
    folder: RunFolder,
    tracker: RunLogger | None,
    *,
    resumed: bool,
) -> None:
    if tracker is not None and settings.trainer["logger"] is not False:
        trainer.loggers = [*trainer.loggers, tracker]
    data, last = settings.data.with_cohort(cohort), folder.last if resumed else None
    try:
        with quiet_lightning():
            trainer.fit(task, datamodule=data, ckpt_path=last)
    except SIGTERMException:  # Lightning would exit as if the run had succeeded
        raise CovnetError(f"Stopped by SIGTERM. Continue with --resume {folder.path}") from None
    if "train/loss" in task.best:
        log.info("Best epoch: %d of %d", task.best["epoch"] + 1, len(task.history))


def _test(
    settings: Settings,
    task: Task,
    cohort: Cohort,
    runtime: Runtime,
    folder: RunFolder,
) -> Results | None:
    """Score the best epoch on the test set or, if that is to be left alone, on validation."""
    data, trial = settings.data, settings.trainer["fast_dev_run"]
    is_test = settings.config["test"]
    limit = int(trial) or (settings.trainer["limit_test_batches"] if is_test else None)
    rows = cohort.rows("test" if is_test else "val")
    if not (some := limited(rows, data.batch_size, limit)):
        return None
    has_one_state = trial or (isinstance(task.model, Predictor) and task.model.network.is_fitted)
    best = task.model if has_one_state else read_model(folder.best)
    results = score(best, cohort, some, data.batch_size, runtime, data.splitter, of=len(rows))
    if trial:
        log.info("fast_dev_run: training, validation and testing work. No result was kept.")
        return None
    trained = bool(task.history) and "train/loss" in task.best
    about: dict[str, Any] = {"best_epoch": task.best["epoch"] + 1} if trained else {}
    appendix = Appendix(
        training=describe_training(
            task, settings.branches, data.batch_size, settings.trainer["max_epochs"]
        ),
        parts=part_sizes(cohort.table),
        histories=[task.history] * trained,
    )
    reporting = settings.reporting
    if not is_test:  # the audit's shortcuts would look at the test set
        about, reporting = (
            about | {"set": "validation", "group": None},
            replace(reporting, audit=False),
        )
    results = replace(results, about=results.about | about, appendix=appendix)
    return reporting.completed(results, best, cohort)
