"""`covnet crossval`."""

from pathlib import Path

from covnet import ranks
from covnet.models.branch import Extractors
from covnet.training.hardware import start
from covnet.training.run_folder import RunFolder
from covnet.workflows.configs import Config, read_config, stack
from covnet.workflows.fitting import set_up, write_config
from covnet.workflows.resumption import POOLING_WAIT_SECONDS, continue_run, pool
from covnet.workflows.settings import Overrides, Settings, Source
from covnet.workflows.training import is_requeued, named_folder, new_folder


def crossval(*configs: Source, overrides: Overrides = (), extractors: Extractors = {}) -> Path:
    """Train a run per fold, so that every patient is tested once, and pool the results.

    With `data.fold` and `run_dir` set, only that fold is trained, as one task of an array job. The
    task that finishes last pools them all.

    Args:
        *configs: Recipes and overlays, as names, paths or dicts. Later ones win.
        overrides: Settings by dotted key, which win over all configs.
        extractors: Your own extractor classes, by the name that a branch gives.

    Returns:
        The cross-validation's folder.
    """
    settings = Settings(configs, overrides)
    runtime = start(settings.trainer_options)
    only, folds = settings.datamodule.fold, range(settings.datamodule.folds)
    if only is not None and settings.config.run_dir is None:
        ranks.fail("One fold of a cross-validation needs --run_dir, the folder that all share.")
    common = _with_fold(settings.stored(), None)

    def is_new(folder: RunFolder) -> bool:
        shared = only is not None or is_requeued(folder, settings)
        if (
            shared
            and folder.folds
            and folder.config.exists()
            and read_config(folder.config) == common
        ):
            return False
        folder.require_empty()
        return True

    def lay_out(folder: RunFolder) -> None:
        if is_new(folder):
            for fold in folds:
                write_config(folder.fold(fold), _with_fold(common, fold))
            write_config(folder, common)

    named = named_folder(settings)
    if named is not None and only is None:
        ranks.on_first(lambda: is_new(named))
    # Bad input shows before any folder is made.
    set_up(Settings([_with_fold(common, only or 0)]), extractors)
    folder = named or new_folder(settings)
    with folder.locked(POOLING_WAIT_SECONDS):
        ranks.on_first(lambda: lay_out(folder))
    for fold in folds if only is None else [only]:
        continue_run(folder.fold(fold), (), extractors, runtime)
    pool(folder)
    return folder.path


def _with_fold(config: Config, fold: int | None) -> Config:
    return stack([config, {"data.fold": fold}])
