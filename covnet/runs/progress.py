"""How far the run in a folder has come."""

from pathlib import Path

import pandas as pd

from covnet.compat.results import has_groups_as_scans
from covnet.config.merging import Config, read_config
from covnet.errors import CovnetError
from covnet.runs.sources import Sources
from covnet.storage.checkpoint import read_checkpoint
from covnet.storage.ownership import was_trained_in
from covnet.storage.run_folder import RunFolder
from covnet.storage.tables import read_csv

FITTED_ONCE = "is_fitted_once"
"""The key that marks the checkpoint of a fitted head, which has nothing to continue."""
_LIMITS = ("max_epochs", "max_steps", "max_time")


def checkpoint_to_continue(run: RunFolder, config: Config) -> Path | None:
    """Return the checkpoint that a run goes on from, or None if it must start at its beginning."""
    for file in (run.best, run.last):
        if not was_trained_in(file, run):
            raise CovnetError(f"{file} is the checkpoint of another run. Restore this run's own.")
    best = read_checkpoint(run.best) if run.best.exists() else {}
    if best.get(FITTED_ONCE):
        return run.best
    epochs_in_best = len(best.get("history", ()))
    if not run.last.exists():
        if run.results.metrics.exists() or epochs_in_best > 1:
            missing = run.last if best else run.best
            raise CovnetError(f"{missing} is missing. Restore it, or start a new run.")
        return None
    last = read_checkpoint(run.last)
    if not {"history", "optimizer_states", "loops"} <= last.keys():
        raise CovnetError(f"{run.last} holds no training state. Restore it, or start a new run.")
    if not epochs_in_best:
        raise CovnetError(f"{run.best} is missing. Restore it, or start a new run.")
    is_shorter = config["trainer"]["max_epochs"] in range(len(last["history"]))
    if is_shorter and not _has_same_length(run, config):
        raise CovnetError(
            f"{run.path} has trained {len(last['history'])} epochs; trainer.max_epochs cannot be "
            "lower."
        )
    return run.last


def is_finished(run: RunFolder, config: Config, sources: Sources) -> bool:
    """Say whether a run has the results that these settings and this data would give it."""
    results = run if config["test"] else run.results
    stored = Sources.read(run) or sources
    return (
        results.metrics.exists()
        and _has_same_length(run, config)
        and read_config(run.config).get("report", {}).items() <= config["report"].items()
        and stored.columns == sources.columns
        and not is_outdated(run, results)
    )


def _has_same_length(run: RunFolder, config: Config) -> bool:
    before = read_config(run.config)["trainer"] if run.config.exists() else {}
    return all(before.get(key) == config["trainer"][key] for key in _LIMITS)


def is_outdated(run: RunFolder, results: RunFolder) -> bool:
    """Say whether a fold of an earlier format has results that a new fold's would not fit."""
    return run.is_fold and has_groups_as_scans(results.path)


def discard_stale_results(run: RunFolder, config: Config) -> None:
    """Before a run changes, remove the results that would then no longer be true of it."""
    only_tested = config["test"] and run.best.exists() and _has_same_length(run, config)
    for folder in {run, run.parent if run.is_fold else run, run if run.is_stage else run.whole}:
        folder.discard_results()
        if not only_tested:
            folder.validation.discard_results()


def sibling_splits(run: RunFolder) -> dict[int, pd.DataFrame] | None:
    """Return the splits that a run must fit, if it is a fold."""
    if not run.is_fold:
        return None
    # A fold's own split binds it only once something has learnt from it.
    is_bound = any(run.path.rglob("*.ckpt"))
    return {
        number: read_csv(other.split)
        for number, other in run.parent.fold_folders.items()
        if other.split.exists() and (is_bound or number != run.number)
    }
