"""`--resume`: continuing a run or a cross-validation from its last whole epoch."""

import logging
from functools import partial
from pathlib import Path

import pandas as pd

from covnet import ranks
from covnet.errors import CovnetError
from covnet.evaluation.results import Results
from covnet.models.branch import Extractors
from covnet.storage.tables import read_csv
from covnet.training.checkpoint import HEADER, read_checkpoint
from covnet.training.hardware import Runtime, start
from covnet.training.run_folder import RunFolder
from covnet.training.trained import Masker, Predictor, read_model
from covnet.workflows.configs import read_config
from covnet.workflows.fitting import fit_and_test, set_up, write_config
from covnet.workflows.settings import Overrides, Settings, override_keys
from covnet.workflows.stages import stages

log = logging.getLogger(__name__)

_MAY_CHANGE = (
    "trainer.",
    "wandb.",
    "report.",
    "data.root",
    "data.labels",
    "data.num_workers",
    "test",
)
POOLING_WAIT_SECONDS = 600


def resume(run: str | Path, overrides: Overrides = (), extractors: Extractors = {}) -> Path:
    """Continue a run, or train a cross-validation's missing folds and pool them.

    Args:
        run: The folder.
        overrides: Changes to the hardware, the length, W&B or where the data lies.
        extractors: Your own extractor classes, by the name that a branch gives.

    Returns:
        The folder.
    """
    if fixed := [key for key in override_keys(overrides) if not key.startswith(_MAY_CHANGE)]:
        raise CovnetError(
            f"A resumed run keeps its settings, so {', '.join(fixed)} cannot change. Start a new "
            f"run from them with --config {Path(run) / 'config.yaml'}."
        )
    path = Path(run)
    folder = RunFolder.existing(path.parent if path.name == "last.ckpt" else path)
    runtime = start(Settings([folder.config], overrides).trainer_options)
    for each in folder.folds or [folder]:
        continue_run(each, overrides, extractors, runtime)
    if folder.folds:
        pool(folder)
    return folder.path


def continue_run(
    run: RunFolder,
    overrides: Overrides,
    extractors: Extractors,
    runtime: Runtime,
    split: pd.DataFrame | None = None,
) -> None:
    """Take a run to its end. Nothing is written until its checkpoint and data have passed."""
    with run.locked():
        settings = Settings([run.config], overrides)
        task, data = settings.model, settings.datamodule
        if ranks.on_first(lambda: _can_continue(run, settings)):
            task.model = read_model(run.last, extractors)
            data.find()
            if isinstance(task.model, Predictor):
                data.adopt_classes(task.model.classes)
            data.read(masks=isinstance(task.model, Masker), split=read_csv(run.split))
        else:
            set_up(settings, extractors, split)
        if ranks.on_first(lambda: _reopen(run, settings)):
            finish_run(settings, runtime, run, extractors)
        else:
            log.info("%s has already finished.", run.path)


def finish_run(
    settings: Settings, runtime: Runtime, run: RunFolder, extractors: Extractors
) -> None:
    """Run the stages that a locked run still lacks, and then its own fit."""
    if not ranks.on_first(run.last.exists):
        for folder, config, split in stages(settings, run, extractors):
            if not ranks.on_first(folder.config.exists):
                ranks.on_first(partial(write_config, folder, Settings([config]).stored()))
            continue_run(folder, config, extractors, runtime, split)
    fit_and_test(settings, runtime, run, extractors)


def _can_continue(run: RunFolder, settings: Settings) -> bool:
    """Say whether there is an epoch to continue from, or the run must start at its beginning."""
    epochs_in_best = len(read_checkpoint(run.best).get("history", ())) if run.best.exists() else 0
    if run.last.exists():
        last = read_checkpoint(run.last)
        is_fitted = last[HEADER].get("head", {}).get("kind", "fc") != "fc"
        if not {"history", *(() if is_fitted else ("optimizer_states", "loops"))} <= last.keys():
            raise CovnetError(
                f"{run.last} holds no training state. Restore it, or start a new run."
            )
        if not epochs_in_best:
            raise CovnetError(f"{run.best} is missing. Restore it, or start a new run.")
        if settings.config.trainer.max_epochs in range(len(last["history"])):
            raise CovnetError(
                f"{run.path} has trained {len(last['history'])} epochs; trainer.max_epochs cannot "
                "be lower."
            )
        return True
    if run.metrics.exists() or epochs_in_best > 1:
        raise CovnetError(f"{run.last} is missing. Restore it, or start a new run.")
    return False


def _reopen(run: RunFolder, settings: Settings) -> bool:
    """Store the changed settings, unless the run has finished and is not being extended."""
    before, now = read_config(run.config), settings.stored()
    limits = ("max_epochs", "max_steps", "max_time")
    if run.metrics.exists() and all(before["trainer"].get(k) == now["trainer"][k] for k in limits):
        return False
    run.metrics.unlink(missing_ok=True)
    write_config(run, now)
    return True


def pool(folder: RunFolder) -> None:
    """Write a cross-validation's pooled results, if all its folds have been tested."""

    def write() -> None:
        if not all(fold.metrics.exists() for fold in folder.folds):
            return
        results = Results.pooled([Results.read(fold.path) for fold in folder.folds])
        splits = [read_csv(fold.split) for fold in folder.folds]
        files = [table.groupby("path")[["patient", "label"]].first() for table in splits]
        tested_twice = results.slices.duplicated(["path", "slice"]).any()
        if tested_twice or not all(map(files[0].equals, files)):
            raise CovnetError(
                f"The folds in {folder.path} were split differently, so the data changed between "
                "them. Start a new cross-validation."
            )
        results.write(folder.path)

    with folder.locked(POOLING_WAIT_SECONDS):
        ranks.on_first(write)
