"""Fitting a head once, in place of training it."""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from covnet import ranks
from covnet.data.batches import Batcher, derived_seed
from covnet.data.cohort import Cohort
from covnet.errors import CovnetError
from covnet.imaging.identifiers import identifier
from covnet.models.fitted import FeatureFile, FittedHead, ScanAttention

if TYPE_CHECKING:
    from covnet.training.classifier import Classifier

_BATCH = 32
_MAX_KERNEL_SAMPLES = 30_000  # its float64 matrix then takes 7 GB


def check_size(task: "Classifier", slices: int, views: int) -> None:
    """Refuse a training set that the task's head cannot be fitted to."""
    network = task.model.network
    if network.is_fitted and views > 1 and task.needs.augment is None:
        ranks.fail("data.views above 1 needs model.augmentation. Set --data.views=1.")
    if network.spec.head.kind == "svm" and slices * views > _MAX_KERNEL_SAMPLES:
        ranks.fail(
            f"An RBF SVM takes at most {_MAX_KERNEL_SAMPLES:,} training slices, and this data "
            f"gives {slices * views:,} or more. Use --model.head.kind=logistic or linear_svm, or "
            "fewer --data.views."
        )


def fit_head(task: "Classifier") -> None:
    """Fit on the training set and calibrate on validation. One rank fits, and all get the head."""
    head, cohort, views = task.model.network.head, task.data.cohort, task.data.views
    assert isinstance(head, FittedHead)
    training, validation = cohort.rows("train"), cohort.rows("val")
    check_size(task, len(training), views)
    batcher, labels = Batcher(cohort, task.needs), cohort.labels
    groups = np.tile(_independent_groups(cohort, task.data.group), views)
    scans = pd.factorize(cohort.table["scan"][training])[0]
    by_scan = isinstance(head, ScanAttention)
    taught = task.scans_of(cohort, "train")[scans] if by_scan else labels[training]
    # Each view of a scan is an example of its own.
    scans = np.concatenate([scans * views + view for view in range(views)])
    weights = {part: values.cpu() for part, values in task.class_weights.items()}
    if by_scan:
        weights = {part: task.weigh(task.scans_of(cohort, part)) for part in weights}
    # Beside the run there is room for the features; a node's /tmp may be small or in memory.
    folder = Path(task.trainer.default_root_dir)

    def fit() -> tuple[dict[str, Tensor], np.ndarray]:
        try:
            with tempfile.TemporaryFile(dir=folder if folder.is_dir() else None) as file:
                width = sum(task.model.network.feature_counts.values())
                features = FeatureFile(file, width, groups, scans)
                for view in range(views):
                    for fused in _fused(task, batcher, training, view):
                        features.append(fused)
                targets = np.tile(taught.numpy(), views)
                head.fit(features, targets, weights["train"].numpy(), task.seed)
        except OSError as error:
            raise CovnetError(
                f"Cannot write the features to {folder}: {error.strerror}. Free some space."
            ) from error
        head.sharpness.fill_(1)
        logits, scores = [], []
        for fused in _fused(task, batcher, validation, 0):
            logits.append(head(fused).cpu())
            scores.append(
                (
                    head.attention(fused) if isinstance(head, ScanAttention) else 0 * fused[:, 0]
                ).cpu()
            )
        examples, truth = torch.cat(logits), labels[validation]
        if by_scan:
            owners = pd.Series(pd.factorize(cohort.table["scan"][validation])[0])
            members = list(map(torch.tensor, owners.groupby(owners).indices.values()))
            attention = torch.cat(scores)
            examples = torch.stack(
                [attention[rows].softmax(0) @ examples[rows] for rows in members]
            )
            truth = task.scans_of(cohort, "val")
        head.calibrate(examples, truth, weights["val"])
        probabilities = (torch.cat(logits) * head.sharpness.cpu()).softmax(1)
        state = {name: value.cpu() for name, value in head.state_dict().items()}
        return state, torch.column_stack([probabilities, torch.cat(scores)]).numpy()

    state, probabilities = ranks.on_first_patiently(fit)
    head.load_state_dict(state)
    task.score(np.array(validation), probabilities)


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


def _fused(task: "Classifier", batcher: Batcher, rows: list[int], view: int) -> Iterator[Tensor]:
    """Yield what the head sees of some rows: as they are in view 0, augmented in the others."""
    runtime = task.runtime
    for start in ranks.progress(range(0, len(rows), _BATCH), f"View {view + 1}", "batch"):
        some = rows[start : start + _BATCH]
        batch = batcher(some, derived_seed(task.seed, view, start) if view else None)
        known = task.model.network.encode(batch.columns)
        known |= {} if view else task.features.completed(batch).features
        batch = batch._replace(features=known).on(runtime.device)
        with runtime.inference():
            fused = task.model.network.fuse(batch.slices, batch.masks, batch.features)
        yield fused
