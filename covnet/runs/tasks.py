"""A run's LightningModule and cohort, made from its settings."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from covnet import ranks
from covnet.columns import find_column, matching_columns, number
from covnet.config.settings import Settings
from covnet.data.cohort import Cohort
from covnet.data.intake import is_long
from covnet.data.items import Item
from covnet.data.module import SliceData
from covnet.data.splits import HELD_OUT
from covnet.data.tables.checks import check_subgroups
from covnet.inference.predictor import Model, Predictor
from covnet.inference.runtime import Runtime
from covnet.models import BranchSpec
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


def make_task(settings: Settings, start: Model | None, changes: Mapping[str, Any]) -> Task:
    """Return the task, around a trained model or a new one.

    Args:
        settings: The run's settings.
        start: The model to go on with.
        changes: Model settings that take the place of the run's own.
    """
    data, items = settings.data, settings.data.found.items
    options = {**settings.model, **changes, "intake": data.intake, "start": start}
    options.pop("pretrain", None)
    if settings.task is Classifier:
        options["classes"] = getattr(start, "classes", None) or data.classes
        branches = (options["branches"] or {}).items()
        options["branches"] = {key: _with_patterns_filled(spec, items) for key, spec in branches}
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
    # After the first fold, the early checks have passed and the cache is full.
    if isinstance(task, Classifier) and is_long(data.found.items) and not data.siblings:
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
        for weights in {spec.weights for spec in settings.branches.values() if spec.weights}:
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


def _with_patterns_filled(spec: BranchSpec, items: Sequence[Item]) -> BranchSpec:
    """Put the headings that they stand for in the place of a branch's patterns."""
    if not any("*" in name for name in spec.columns):
        return spec
    headings = dict.fromkeys(heading for item in items for heading in item.columns)
    names = list(
        dict.fromkeys(h for name in spec.columns for h in matching_columns(name, headings))
    )
    cells = (item.columns.get(find_column(name, headings), "") for item in items for name in names)
    return replace(spec, columns=names, options={"numbers": None not in map(number, cells)})
