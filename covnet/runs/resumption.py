"""`--resume`: continuing a run or a cross-validation from its last whole epoch."""

from pathlib import Path

from covnet.config.merging import Config, Overrides, layers, leaves, stack
from covnet.config.settings import Settings
from covnet.config.stored import places_data, stored_config
from covnet.errors import CovnetError
from covnet.runs.ablation import run_variants
from covnet.runs.crossvalidation import run_folds, with_fold
from covnet.runs.run import run as run_to_end
from covnet.storage.run_folder import RunFolder
from covnet.training.launch import check_allocation

_MAY_CHANGE = ("trainer.", "wandb.", "report.", "data.num_workers", "test")


def resume(run: str | Path, overrides: Overrides = ()) -> Path:
    """Continue a run, or train what a cross-validation or an ablation lacks, and join it.

    Args:
        run: The folder.
        overrides: Changes to the hardware, the length, W&B or where the data lies.

    Returns:
        The folder.
    """
    changes = layers([], overrides)
    keys = [key for layer in changes for key, _ in leaves(layer)]
    if fixed := [key for key in keys if not (key.startswith(_MAY_CHANGE) or places_data(key))]:
        raise CovnetError(
            f"A resumed run keeps its settings, so {', '.join(fixed)} cannot change. Start a new "
            f"run from them with --config {Path(run) / 'config.yaml'}."
        )
    path = Path(run)
    folder = RunFolder.existing(path.parent if path.name == "last.ckpt" else path)
    if folder.is_adapted:
        raise CovnetError(
            f"{folder.path} is an adapted model, which has no training to continue. Run `covnet "
            "adapt` again, with another --out."
        )

    def config_in(stored: RunFolder) -> Config:
        config = stack([stored_config(stored.config, keys), *changes])
        check_allocation(config["trainer"])
        return config

    # This refuses a change that would have no effect.
    Settings([stored_config(folder.config, keys)], overrides)
    if folder.plan.exists():
        if any(key.startswith("trainer.max_") for key in keys):
            raise CovnetError("An ablation keeps the length of its training. Start a new one.")
        run_variants(folder, Settings([config_in(folder)], is_stored=True))
        return folder.path
    if not (folder.is_crossval or folder.is_fold):
        run_to_end(Settings([config_in(folder)], is_stored=True), folder)
        return folder.path
    whole = folder.parent if folder.is_fold else folder
    # A new fold takes the settings of one that has begun, which has any earlier changes to the
    # data's place and to the length of training.
    begun = [f for f in whole.fold_folders.values() if f.has_begun and f.config.exists()]

    def config_of(number: int) -> Config:
        fold = whole.fold(number)
        return with_fold(config_in(fold if fold in begun else [*begun, whole][0]), number)

    run_folds(whole, folder.number, config_of)
    return folder.path
