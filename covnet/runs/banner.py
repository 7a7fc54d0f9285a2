"""What a run says before it trains, and saying it only once for many runs."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from covnet.config.settings import Settings
from covnet.data.cohort import Cohort
from covnet.data.splits import HELD_OUT, part_sizes
from covnet.evaluation.model_use import feature_counts
from covnet.inference.predictor import Predictor
from covnet.inference.runtime import Runtime
from covnet.storage.run_folder import RunFolder
from covnet.training.task import Task

log = logging.getLogger(__name__)

_REPEATING = (__name__, "covnet.data.items", "covnet.data.open_slices", "covnet.training.tracking")


@contextmanager
def saying_once() -> Iterator[None]:
    """Drop the lines about the data, the model and W&B that an earlier run has printed."""
    said: set[str] = set()

    def is_new(record: logging.LogRecord) -> bool:
        before = len(said)
        said.add(record.getMessage())
        return len(said) > before

    with ExitStack() as stack:
        for logger in map(logging.getLogger, _REPEATING):
            logger.addFilter(is_new)
            stack.callback(logger.removeFilter, is_new)
        yield


def announce(
    settings: Settings, task: Task, cohort: Cohort, runtime: Runtime, folder: RunFolder
) -> None:
    """Print the folder, the data, its split, the model and the hardware."""
    table, model = cohort.table, task.model
    columns = zip(*part_sizes(table).values(), strict=True)
    slices, patients = (" / ".join(f"{n:,}" for n in column) for column in columns)
    lines = {
        "Run": folder.path,
        "Data": f"{cohort.title}, protocol {settings.data.protocol}",
        "Split": f"{slices} slices of {patients} {cohort.patients} patients (train / val / test)",
    }
    if held_out := table["patient"][table["part"] == HELD_OUT].nunique():
        lines["Held out"] = (
            f"Scans of {held_out:,} patients, which are tested with their own group."
            if settings.data.group
            else f"{held_out:,} patients of the data's own test set. `covnet evaluate` with the "
            "same data overlay scores them."
        )
    if isinstance(model, Predictor):
        lines["Classes"] = ", ".join(model.classes) + " (positive)" * (len(model.classes) == 2)
        counts = feature_counts(model.network)
        lines["Features"] = " + ".join(
            f"{counts[key]:,} ({branch.name}{', frozen' * branch.spec.frozen})"
            for key, branch in model.network.branches.items()
        )
    for key, value in (lines | {"Hardware": runtime}).items():
        log.info("%-10s%s", f"{key}:", value)
