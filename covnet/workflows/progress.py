"""How far the run in a folder has come."""

from covnet.errors import CovnetError
from covnet.storage.checkpoint import HEADER, read_checkpoint
from covnet.storage.run_folder import RunFolder
from covnet.workflows.configs import Config, read_config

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
    if not run.metrics.exists():
        return False
    before = read_config(run.config)["trainer"]
    return all(before.get(key) == config["trainer"][key] for key in _LIMITS)
