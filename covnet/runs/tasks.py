"""A run's LightningModule and cohort, made from its settings."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from covnet import ranks
from covnet.config.settings import Settings
from covnet.data.cohort import Cohort
from covnet.data.intake import is_long
from covnet.data.module import SliceData
from covnet.data.splits import HELD_OUT
from covnet.data.tables.checks import check_subgroups
from covnet.inference.predictor import Model, Predictor
from covnet.inference.runtime import Runtime
from covnet.models.backbones import PretrainedCNN
from covnet.models.branch import Extractors
from covnet.models.weights import is_builtin
from covnet.runs.first_pass import prepare
from covnet.storage.run_folder import RunFolder
from covnet.storage.tables import read_csv
from covnet.training import Classifier
from covnet.training.classifier import is_recipe
from covnet.training.head_fitting import check_size
from covnet.training.segmenter import NEEDS_MASKS
from covnet.training.task import Task

# An estimate from a few scans is refused only if it is clearly too large.
_SURELY = 0.8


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
        options |= {"classes": classes, "extractors": extractors}
        options |= {"open_lungs": data.open_lungs, "slice_step": data.slice_step}
    elif not all(item.lungs and item.lesions for item in items):
        ranks.fail(NEEDS_MASKS)
    made: list[Task] = []
    torch.manual_seed(settings.config["seed_everything"])
    ranks.on_each(lambda: made.append(settings.task(**options)))
    return made[0]


def new_cohort(
    settings: Settings, task: Task, runtime: Runtime, split: pd.DataFrame | None, *, final: bool
) -> Cohort:
    """Split the data, or follow another run's split, and check that the task can use it.

    Args:
        settings: The run's settings.
        task: Its task.
        runtime: The device and precision.
        split: Another run's split of the same files.
        final: Whether the task has its true weights, and not stand-ins for an earlier run's.
    """
    data = settings.data
    if not is_recipe(settings.model.get("segmenter")):  # until then, the built-in one stands in
        check_segmenter(task.model, data)
    if isinstance(task, Classifier) and is_long(data.found.items):
        outline = ranks.on_first(lambda: data.outline(task.needs))
        _check_columns(settings, task, outline)
        unused = {
            outline.items[n].source.path for n in outline.table["item"][outline.rows(HELD_OUT)]
        }
        share = len(outline.rows("train")) / (len(outline) - len(unused)) * _SURELY

        def check_slices(count: float) -> None:
            if data.protocol == "patient":
                check_size(task, int(count * share), data.views)

        prepare(data, task.needs, task.model if final else None, runtime, check_slices, unused)
    cohort = data.split(task.needs) if split is None else data.read(task.needs).following(split)
    if isinstance(task, Classifier):
        check_size(task, len(cohort.rows("train")), data.views)
        _check_columns(settings, task, cohort)
        branches = [settings.model["backbone"], *(settings.model["branches"] or {}).values()]
        for weights in {branch.weights for branch in branches if branch and branch.weights}:
            _check_unseen(cohort, Path(weights).expanduser())
    return cohort


def _check_columns(settings: Settings, task: Classifier, cohort: Cohort) -> None:
    task.fit_columns(cohort)
    ranks.on_first(lambda: check_subgroups(cohort, settings.reporting.subgroups))


def check_segmenter(model: Model, data: SliceData) -> None:
    """Refuse to test the built-in segmenter, alone or inside a model, on its own training data."""
    unet = model.network.unet if isinstance(model, Predictor) else model.unet
    if data.known_to_builtin and unet and is_builtin(unet):
        ranks.fail(
            f"The built-in segmenter was trained on the masks of {data.title}, so results on them "
            "would be optimistically biased. Use other data, or a U-Net that has not seen the test "
            "patients, as with --model.segmenter=unet_resnet18.yaml."
        )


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


def describe_training(settings: Settings, task: Task) -> str:
    """Return what a methods section says about pretraining, the optimiser and the epochs."""
    sentences, own = [], task.optimization
    named = {"backbone": settings.model.get("backbone"), **(settings.model.get("branches") or {})}
    for key, branch in task.model.network.branches.items() if isinstance(task, Classifier) else ():
        if branch.has_weights:
            spec, config = (
                named[key],
                getattr(getattr(branch.extractor, "model", None), "pretrained_cfg", {}),
            )
            start = "random weights"
            if spec.weights:
                start = "weights of our own"
            elif spec.pretrained and isinstance(branch.extractor, PretrainedCNN):
                start = f"the pretrained weights {config.get('hf_hub_id') or 'of torchvision'}"
            sentences.append(f"{branch.name} started from {start}.")
    if task.history and "train/loss" in task.best:
        name = {"adam": "Adam", "adamw": "AdamW", "sgd": "SGD"}[own.name]
        stop = (
            f", or until {own.patience} had passed without a better {own.monitor}"
            if own.patience
            else ""
        )
        sentences.append(
            f"We trained with {name} (learning rate {own.lr:g}, and {own.pretrained_lr:g} for any "
            f"pretrained weights; {own.schedule} schedule) in batches of "
            f"{settings.data.batch_size} for up to {settings.trainer['max_epochs']} epochs{stop}, "
            "and kept the best epoch."
        )
    else:
        sentences.append("The head was fitted once over fixed features, without epochs.")
    return " ".join(dict.fromkeys(sentences))
