"""`covnet train`."""

import os
from pathlib import Path

from covnet.config.merging import Overrides, Source
from covnet.config.settings import Settings
from covnet.config.stored import has_settings
from covnet.process import ranks
from covnet.runs.run import run
from covnet.storage.cache import digest
from covnet.storage.run_folder import RunFolder
from covnet.training.launch import batch_job, check_allocation, start


def train(*configs: Source, overrides: Overrides = ()) -> Path:
    """Train, test and report.

    Args:
        *configs: Recipes and overlays, as names, paths or dicts. Later ones win.
        overrides: Settings by dotted key, which win over all configs.

    Returns:
        The run's folder.

    Example:
        Train on your own scans, and give the texture branch two scales in place of three.

        >>> import covnet
        >>> changes = {"data.root": "my_scans", "model.branches.texture.options.scales": 2}
        >>> configs = ["texture.yaml", "data/folder.yaml"]
        >>> run = covnet.train(*configs, overrides=changes)  # doctest: +SKIP
        >>> (run / "report.html").exists()  # doctest: +SKIP
        True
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
    is_restarted = os.environ.get("SLURM_RESTART_COUNT", "0") != "0"

    def choose_folder() -> tuple[RunFolder, bool]:
        if settings.run_dir is not None:
            folder = RunFolder(Path(settings.run_dir).expanduser())
        elif job := batch_job():
            folder = RunFolder(family / f"slurm-{job}-{digest(settings.config)[:6]}")
            if folder.path.exists() and not is_restarted:  # The job runs the same command again.
                folder = RunFolder.new(family)
        else:
            folder = RunFolder.new(family)
        return folder, is_restarted and has_settings(folder.config, settings.config)

    return ranks.on_first(choose_folder)
