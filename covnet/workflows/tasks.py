"""A run's LightningModule and cohort, made from its settings."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from covnet import ranks
from covnet.data.cohort import Cohort
from covnet.inference.predictor import Model
from covnet.models.branch import Extractors
from covnet.storage.run_folder import RunFolder
from covnet.storage.tables import read_csv
from covnet.training import Classifier
from covnet.training.head_fitting import check_size
from covnet.training.segmenter import NEEDS_MASKS
from covnet.training.task import Task
from covnet.workflows.settings import Settings


def make_task(
    settings: Settings, extractors: Extractors, start: Model | None, changes: Mapping[str, Any]
) -> Task:
    """Return the task, around a trained model or a new one.

    Args:
        settings: The run's settings.
        extractors: Your own extractor classes.
        start: The model to go on with.
        changes: Model settings that take the place of the run's own.
    """
    data, options = settings.data, {**settings.model, **changes}
    options.pop("pretrain", None)
    options |= {"canvas": data.canvas, "hu_window": data.reading.window, "start": start}
    items = data.found.items
    if settings.task is Classifier:
        classes = getattr(start, "classes", None) or data.classes
        options |= {"classes": classes, "open_lungs": data.open_lungs, "extractors": extractors}
    elif not all(item.lungs and item.lesions for item in items):
        ranks.fail(NEEDS_MASKS)
    made: list[Task] = []
    torch.manual_seed(settings.config["seed_everything"])
    ranks.on_each(lambda: made.append(settings.task(**options)))
    return made[0]


def new_cohort(settings: Settings, task: Task, split: pd.DataFrame | None) -> Cohort:
    """Split the data, or follow another run's split, and check that the task can use it."""
    data = settings.data
    cohort = data.split(task.needs) if split is None else data.read(task.needs).following(split)
    if isinstance(task, Classifier):
        check_size(task, len(cohort.rows("train")), data.views)
        branches = [settings.model["backbone"], *(settings.model["branches"] or {}).values()]
        for weights in {branch.weights for branch in branches if branch and branch.weights}:
            _check_unseen(cohort, Path(weights).expanduser())
    return cohort


def _check_unseen(cohort: Cohort, weights: Path) -> None:
    """Weights that were trained on this run's test slices would leak them into it."""
    source = RunFolder.around(weights)
    if source is not None and source.split.exists():
        earlier, table = read_csv(source.split), cohort.table
        seen = earlier["fingerprint"][earlier["part"].isin(["train", "val"])]
        if count := table["fingerprint"][table["part"] == "test"].isin(seen).sum():
            ranks.fail(
                f"{weights} was trained on {count:,} of this run's test slices. Start from a run "
                "on other patients, or on the same data, fold and data.seed."
            )
