"""`covnet train`."""

import os
from pathlib import Path

from lightning_fabric.plugins.environments.slurm import SLURMEnvironment

from covnet import ranks
from covnet.models.branch import Extractors
from covnet.storage.cache import digest
from covnet.training.hardware import start
from covnet.training.run_folder import RunFolder
from covnet.workflows.configs import read_config
from covnet.workflows.fitting import set_up, write_config
from covnet.workflows.resumption import continue_run, finish_run
from covnet.workflows.settings import Overrides, Settings, Source


def train(*configs: Source, overrides: Overrides = (), extractors: Extractors = {}) -> Path:
    """Train, test and report.

    Args:
        *configs: Recipes and overlays, as names, paths or dicts. Later ones win.
        overrides: Settings by dotted key, which win over all configs.
        extractors: Your own extractor classes, by the name that a branch gives.

    Returns:
        The run's folder.
    """
    settings = Settings(configs, overrides)
    runtime = start(settings.trainer_options)
    if (named := named_folder(settings)) is not None:
        if ranks.on_first(lambda: is_requeued(named, settings)):
            continue_run(named, (), extractors, runtime)
            return named.path
        ranks.on_first(named.require_empty)
    set_up(settings, extractors)
    run = named or new_folder(settings)
    with run.locked():
        ranks.on_first(run.require_empty)  # another job may have come while the data was read
        ranks.on_first(lambda: write_config(run, settings.stored()))
        finish_run(settings, runtime, run, extractors)
    return run.path


def _family(settings: Settings) -> Path:
    return Path(settings.trainer_options["default_root_dir"] or "runs", settings.config.recipe)


def named_folder(settings: Settings) -> RunFolder | None:
    """Return the folder that the user chose, or one that a requeued SLURM job finds again."""
    if settings.config.run_dir is not None:
        return RunFolder(Path(settings.config.run_dir).expanduser())
    if SLURMEnvironment.detect() and (job := os.environ.get("SLURM_JOB_ID")):
        return RunFolder(_family(settings) / f"slurm-{job}-{digest(settings.stored())[:6]}")
    return None


def new_folder(settings: Settings) -> RunFolder:
    """Create a folder under `runs/<recipe>/`."""
    return ranks.on_first(lambda: RunFolder.new(_family(settings)))


def is_requeued(run: RunFolder, settings: Settings) -> bool:
    """Say whether SLURM has restarted the job that began this run."""
    restarted = os.environ.get("SLURM_RESTART_COUNT", "0") != "0"
    return restarted and run.config.exists() and read_config(run.config) == settings.stored()
