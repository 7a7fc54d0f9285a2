"""Fitting a head once, in place of training it."""

import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from covnet import ranks
from covnet.data.batches import Batcher, derived_seed
from covnet.data.cohort import Cohort
from covnet.data.labelling import labelled_scans
from covnet.errors import CovnetError
from covnet.imaging.identifiers import identifier
from covnet.inference.features import FeatureCache
from covnet.inference.predictor import Predictor
from covnet.inference.table import class_numbers
from covnet.models.fitted import FeatureFile, FittedHead
from covnet.training.task import Task

_BATCH = 32


def check_size(task: Task, slices: int, views: int) -> None:
    """Refuse a training set that the task's head cannot be fitted to."""
    head = task.model.network.head if isinstance(task.model, Predictor) else None
    if not isinstance(head, FittedHead):
        return
    if views > 1 and task.needs.augment is None:
        ranks.fail("data.views above 1 needs model.augmentation. Set --data.views=1.")
    if slices * views > head.max_examples:
        ranks.fail(
            f"The {head.spec.kind} head takes at most {head.max_examples:,} training slices, and "
            f"this data gives {slices * views:,} or more. Use --model.head.kind=logistic or "
            "linear_svm, or fewer --data.views."
        )


def scan_labels(model: Predictor, cohort: Cohort, part: str) -> Tensor:
    """Return the place among the classes of each scan of a set, in the order of their rows."""
    rows = cohort.table.loc[cohort.rows(part)]
    labels = labelled_scans(rows, model.classes, ordered=model.ordered)["label"]
    return torch.from_numpy(class_numbers(labels, model.classes))


def examples(model: Predictor, cohort: Cohort, part: str) -> Tensor:
    """Return the labels that a head learns from: of scans if it pools them, or else of slices."""
    if model.network.attends:
        return scan_labels(model, cohort, part)
    return cohort.labels[cohort.rows(part)]


def fit_head(
    task: Task, model: Predictor, cached: FeatureCache, weigh: Callable[[Tensor], Tensor]
) -> None:
    """Fit on the training set and calibrate on validation. One rank fits, and all get the head.

    Args:
        task: The model's task, under a Trainer.
        model: The model.
        cached: Its features.
        weigh: Gives the weight of each class from the labels of a set.
    """
    network, cohort, views = model.network, task.data.cohort, task.data.views
    head = network.head
    assert isinstance(head, FittedHead)
    rows = {part: cohort.rows(part) for part in ("train", "val")}
    check_size(task, len(rows["train"]), views)
    labels = {part: examples(model, cohort, part) for part in rows}
    scans = {part: pd.factorize(cohort.table["scan"][rows[part]])[0] for part in rows}
    batcher = Batcher(cohort, task.needs)
    # Beside the run there is room for the features; a node's /tmp may be small or in memory.
    folder = Path(task.trainer.default_root_dir)

    def fused(part: str, view: int) -> Iterator[Tensor]:
        """Yield what the head sees: the slices as they are in view 0, augmented in the others."""
        starts = range(0, len(rows[part]), _BATCH)
        for start in ranks.progress(starts, f"View {view + 1}", "batch"):
            some = rows[part][start : start + _BATCH]
            seed = derived_seed(task.seed, view, start)
            batch = batcher(some, seed) if view else cached.batch_of(some)
            yield task.runtime.apply(network.fuse, batch)

    def fit() -> None:
        groups = np.tile(_independent_groups(cohort, task.data.group), views)
        # Each view of a scan is an example of its own.
        owners = np.concatenate([scans["train"] * views + view for view in range(views)])
        taught = labels["train"][scans["train"]] if network.attends else labels["train"]
        blocks = list(network.feature_counts.values()) if network.is_concatenated else []
        with tempfile.TemporaryFile(dir=folder if folder.is_dir() else None) as file:
            features = FeatureFile(file, network.width, groups, owners, blocks)
            for view in range(views):
                for batch in fused("train", view):
                    features.append(batch)
            head.fit(features, np.tile(taught, views), weigh(labels["train"]).numpy(), task.seed)

    def fit_and_calibrate() -> tuple[dict[str, Tensor], Tensor, Tensor]:
        try:
            fit()
        except OSError as error:
            raise CovnetError(
                f"Cannot write the features to {folder}: {error.strerror}. Free some space."
            ) from error
        head.sharpness.fill_(1)
        outputs = map(network.decide, fused("val", 0))
        logits, attention = (torch.cat(own).cpu() for own in zip(*outputs, strict=True))
        pooled = logits
        if network.attends:
            each = (torch.from_numpy(scans["val"] == scan) for scan in range(len(labels["val"])))
            pooled = torch.stack([attention[own].softmax(0) @ logits[own] for own in each])
        head.calibrate(pooled, labels["val"], weigh(labels["val"]))
        state = {name: value.cpu() for name, value in head.state_dict().items()}
        return state, (logits * state["sharpness"]).softmax(1), attention

    state, probabilities, attention = ranks.on_first_patiently(fit_and_calibrate)
    head.load_state_dict(state)
    task.score(np.array(rows["val"]), probabilities.numpy(), attention.numpy())


def _independent_groups(cohort: Cohort, column: str | None) -> np.ndarray:
    """Return the hospital of each training row if each class has several, or else its patient.

    A penalty that is chosen across hospitals is the one for the next hospital.
    """
    rows, name = cohort.rows("train"), column or "source"
    groups = cohort.table["patient"][rows]
    if column or name in cohort.headings:
        hospitals = cohort.column(name)[rows].map(identifier)
        if hospitals.groupby(cohort.table["label"][rows]).nunique().min() > 1:
            groups = hospitals
    return np.asarray(pd.factorize(groups)[0])
