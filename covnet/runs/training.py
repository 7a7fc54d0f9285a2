"""`covnet train`."""

import os
from pathlib import Path

from lightning_fabric.plugins.environments import SLURMEnvironment

from covnet import ranks
from covnet.config.merging import Overrides, Source, read_config
from covnet.config.settings import Settings
from covnet.registry import Extractors, with_extractors
from covnet.runs.run import run
from covnet.storage.cache import digest
from covnet.storage.run_folder import RunFolder
from covnet.training.launch import check_allocation, start


@with_extractors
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
    folder, requeued = begin(settings)
    run(settings, folder, new=not requeued)
    return folder.path


def begin(settings: Settings) -> tuple[RunFolder, bool]:
    """Start the processes. Return the folder, and whether SLURM has restarted the job in it."""
    check_allocation(settings.trainer)
    start(settings.trainer)
    family = Path(settings.trainer["default_root_dir"] or "runs", settings.config["recipe"])
    if settings.run_dir is not None:
        folder = RunFolder(Path(settings.run_dir).expanduser())
    elif SLURMEnvironment.detect() and (job := os.environ.get("SLURM_JOB_ID")):
        folder = RunFolder(family / f"slurm-{job}-{digest(settings.config)[:6]}")
    else:
        folder = ranks.on_first(lambda: RunFolder.new(family))

    def is_requeued() -> bool:
        restarted = os.environ.get("SLURM_RESTART_COUNT", "0") != "0"
        return (
            restarted and folder.config.exists() and read_config(folder.config) == settings.config
        )

    return folder, ranks.on_first(is_requeued)
