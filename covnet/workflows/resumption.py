"""`--resume`: continuing a run or a cross-validation from its last whole epoch."""

from pathlib import Path

from covnet.errors import CovnetError
from covnet.models.branch import Extractors
from covnet.storage.run_folder import RunFolder
from covnet.training.launch import check_allocation
from covnet.workflows.configs import Overrides, layers, leaves, stack
from covnet.workflows.crossvalidation import join_folds
from covnet.workflows.run import run as run_to_end
from covnet.workflows.stored import stored_config

_MAY_CHANGE = (
    "trainer.",
    "wandb.",
    "report.",
    "data.root",
    "data.labels",
    "data.num_workers",
    "test",
)


def resume(run: str | Path, overrides: Overrides = (), extractors: Extractors = {}) -> Path:
    """Continue a run, or train a cross-validation's missing folds and join them.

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
    found = None
    for each in folder.folds or [folder]:
        config = stack([stored_config(each.config, keys), *changes])
        config["data"].setdefault("slice_step", 0)  # the runs of format 1 take every slice
        check_allocation(config["trainer"])
        found = run_to_end(config, each, extractors, found=found)
    if folder.folds:
        join_folds(folder)
    return folder.path
