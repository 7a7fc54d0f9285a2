"""`--resume`: continuing a run or a cross-validation from its last whole epoch."""

from pathlib import Path

from covnet.config.merging import Config, Overrides, layers, leaves, stack
from covnet.config.settings import Settings
from covnet.config.stored import stored_config
from covnet.errors import CovnetError
from covnet.registry import Extractors, with_extractors
from covnet.runs.ablation import run_variants
from covnet.runs.crossvalidation import run_folds, with_fold
from covnet.runs.run import run as run_to_end
from covnet.storage.run_folder import RunFolder
from covnet.training.launch import check_allocation

_MAY_CHANGE = (
    "trainer.",
    "wandb.",
    "report.",
    "data.root",
    "data.labels",
    "data.num_workers",
    "test",
)


@with_extractors
def resume(run: str | Path, overrides: Overrides = (), extractors: Extractors = {}) -> Path:
    """Continue a run, or train what a cross-validation or an ablation lacks, and join it.

    Args:
        run: The folder.
        overrides: Changes to the hardware, the length, W&B or where the data lies.
        extractors: Your own extractor classes, by the name that a branch gives.

    Returns:
        The folder.
    """
    changes = layers([], overrides)
    keys = [key for layer in changes for key, _ in leaves(layer)]
    if fixed := [key for key in keys if not key.startswith(_MAY_CHANGE)]:
        raise CovnetError(
            f"A resumed run keeps its settings, so {', '.join(fixed)} cannot change. Start a new "
            f"run from them with --config {Path(run) / 'config.yaml'}."
        )
    path = Path(run)
    folder = RunFolder.existing(path.parent if path.name == "last.ckpt" else path)

    def config_in(stored: RunFolder) -> Config:
        config = stack([stored_config(stored.config, keys), *changes])
        config["data"].setdefault("slice_step", 0)  # the runs of format 1 take every slice
        check_allocation(config["trainer"])
        return config

    if folder.plan.exists():
        if any(key.startswith("trainer.max_") for key in keys):
            raise CovnetError("An ablation keeps the length of its training. Start a new one.")
        run_variants(folder, Settings([config_in(folder)]))
        return folder.path
    if not (folder.is_crossval or folder.is_fold):
        run_to_end(Settings([config_in(folder)]), folder)
        return folder.path
    whole = folder.parent if folder.is_fold else folder
    # Its siblings know where the data has moved to, and for how long folds now train.
    begun = [f for f in whole.fold_folders.values() if f.has_begun and f.config.exists()]

    def config_of(number: int) -> Config:
        own = whole.fold(number)
        return with_fold(config_in(own if own in begun else [*begun, whole][0]), number)

    run_folds(whole, folder.number, config_of)
    return folder.path
