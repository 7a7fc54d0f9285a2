"""`covnet crossval`."""

from pathlib import Path

from covnet import ranks
from covnet.errors import CovnetError
from covnet.evaluation.results import Results
from covnet.models.branch import Extractors
from covnet.storage.run_folder import RunFolder
from covnet.storage.tables import read_csv
from covnet.workflows.configs import Config, Overrides, Source, read_config, write_config
from covnet.workflows.run import run
from covnet.workflows.settings import Settings
from covnet.workflows.training import begin

_WAIT_SECONDS = 600  # for another task of an array job


def crossval(*configs: Source, overrides: Overrides = (), extractors: Extractors = {}) -> Path:
    """Train a run per fold, so that every patient is tested once, and join the results.

    With `data.fold` and `run_dir` set, only that fold is trained, as one task of an array job. The
    task that finishes last joins them all.

    Args:
        *configs: Recipes and overlays, as names, paths or dicts. Later ones win.
        overrides: Settings by dotted key, which win over all configs.
        extractors: Your own extractor classes, by the name that a branch gives.

    Returns:
        The cross-validation's folder.
    """
    settings = Settings(configs, overrides)
    folder, requeued = begin(settings)
    only, common = settings.data.fold, _with_fold(settings.config, None)
    if only is not None and settings.run_dir is None:
        ranks.fail("One fold of a cross-validation needs --run_dir, the folder that all share.")
    folds = range(settings.data.fold_count)

    def lay_out() -> None:
        shared = (only is not None or requeued) and folder.folds and folder.config.exists()
        if not (shared and read_config(folder.config) == common):
            folder.require_empty()
            for fold in folds:
                write_config(folder.fold(fold).config, _with_fold(common, fold))
            write_config(folder.config, common)

    with folder.locked(_WAIT_SECONDS):
        ranks.on_first(lay_out)
    try:
        for fold in folds if only is None else [only]:
            run(_with_fold(common, fold), folder.fold(fold), extractors, found=settings.data.found)
    except CovnetError:
        if only is None and ranks.rank() == 0:
            folder.discard_if_unused()
        raise
    join_folds(folder)
    return folder.path


def _with_fold(config: Config, fold: int | None) -> Config:
    return config | {"data": config["data"] | {"fold": fold}}


def join_folds(folder: RunFolder) -> None:
    """Write a cross-validation's results over all folds, if all have been tested."""

    def write() -> None:
        tested = all(fold.metrics.exists() for fold in folder.folds)
        sources = [fold if tested else fold.validation for fold in folder.folds]
        if not all(source.metrics.exists() for source in sources):
            return
        results = Results.joined([Results.read(source.path) for source in sources])
        splits = [read_csv(fold.split) for fold in folder.folds]
        files = [table.groupby("path")[["patient", "label"]].first() for table in splits]
        tested_twice = tested and results.slices.duplicated(["path", "slice"]).any()
        if tested_twice or not all(map(files[0].equals, files)):
            raise CovnetError(
                f"The folds in {folder.path} were split differently, so the data changed between "
                "them. Start a new cross-validation."
            )
        results.write((folder if tested else folder.validation).path)

    with folder.locked(_WAIT_SECONDS):
        ranks.on_first(write)
