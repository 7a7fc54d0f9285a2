"""How far the run in a folder has come."""

import pandas as pd

from covnet.config.merging import Config, read_config
from covnet.errors import CovnetError
from covnet.storage.checkpoint import HEADER, read_checkpoint
from covnet.storage.run_folder import RunFolder
from covnet.storage.tables import read_csv

_LIMITS = ("max_epochs", "max_steps", "max_time")


def can_continue(run: RunFolder, config: Config) -> bool:
    """Say whether there is an epoch to continue from, or the run must start at its beginning."""
    epochs_in_best = len(read_checkpoint(run.best).get("history", ())) if run.best.exists() else 0
    if not run.last.exists():
        if run.metrics.exists() or epochs_in_best > 1:
            raise CovnetError(f"{run.last} is missing. Restore it, or start a new run.")
        return False
    last = read_checkpoint(run.last)
    is_fitted = last[HEADER].get("head", {}).get("kind", "fc") != "fc"
    if not {"history", *(() if is_fitted else ("optimizer_states", "loops"))} <= last.keys():
        raise CovnetError(f"{run.last} holds no training state. Restore it, or start a new run.")
    if not epochs_in_best:
        raise CovnetError(f"{run.best} is missing. Restore it, or start a new run.")
    if config["trainer"]["max_epochs"] in range(len(last["history"])):
        raise CovnetError(
            f"{run.path} has trained {len(last['history'])} epochs; trainer.max_epochs cannot be "
            "lower."
        )
    return True


def is_finished(run: RunFolder, config: Config) -> bool:
    """Say whether a run has its results, and is not being extended."""
    return run.metrics.exists() and _has_same_length(run, config) and not is_outdated(run, run)


def _has_same_length(run: RunFolder, config: Config) -> bool:
    before = read_config(run.config)["trainer"] if run.config.exists() else {}
    return all(before.get(key) == config["trainer"][key] for key in _LIMITS)


def is_outdated(run: RunFolder, results: RunFolder) -> bool:
    """Say whether a fold has scored inferred groups as scans, which its siblings would not."""
    if not run.is_fold:
        return False
    rows = read_csv(results.path / "predictions.csv", only=["scan", "patient"])
    return bool((rows["scan"].eq(rows["patient"]) & rows["scan"].str.startswith("inferred-")).any())


def discard_stale_results(run: RunFolder, config: Config) -> None:
    """Before a run changes, remove the results that would then no longer be true of it."""
    only_tested = config["test"] and run.last.exists() and _has_same_length(run, config)
    for folder in [run.parent, run] if run.is_fold else [run]:
        folder.discard_results()
        if not only_tested:
            folder.validation.discard_results()


def sibling_splits(run: RunFolder, config: Config) -> dict[int, pd.DataFrame] | None:
    """Return the splits that a run must fit, if it is a fold or a fold's stage on the same data."""
    fold = run
    if not run.is_fold:
        fold = run.parent
        if not (fold.is_fold and read_config(fold.config)["data"] == config["data"]):
            return None
    # A fold's own split binds it only once something has learnt from it.
    is_bound = any(fold.path.rglob("*.ckpt"))
    return {
        number: read_csv(other.split)
        for number, other in fold.parent.fold_folders.items()
        if other.split.exists() and (is_bound or number != fold.number)
    }
