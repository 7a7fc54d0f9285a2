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
from covnet.errors import CovnetError
from covnet.models.fitted import FeatureFile, FittedHead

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
            f"An RBF SVM takes at most {_MAX_KERNEL_SAMPLES:,} training slices, and there are "
            f"{slices * views:,}. Use --model.head.kind=logistic or linear_svm, or fewer "
            "--data.views."
        )


def fit_head(task: "Classifier") -> None:
    """Fit on the training set and calibrate on validation. One rank fits, and all get the head."""
    head, cohort, views = task.model.network.head, task.data.cohort, task.data.views
    assert isinstance(head, FittedHead)
    training, validation = cohort.rows("train"), cohort.rows("val")
    check_size(task, len(training), views)
    batcher, labels = Batcher(cohort, task.needs), cohort.labels
    patients = np.tile(pd.factorize(cohort.table["patient"][training])[0], views)
    weights = {part: values.cpu() for part, values in task.class_weights.items()}
    # Beside the run there is room for the features; a node's /tmp may be small or in memory.
    folder = Path(task.trainer.default_root_dir)

    def fit() -> tuple[dict[str, Tensor], np.ndarray]:
        try:
            with tempfile.TemporaryFile(dir=folder if folder.is_dir() else None) as file:
                width = sum(task.model.network.feature_counts.values())
                features = FeatureFile(file, width, patients)
                for view in range(views):
                    for fused in _fused(task, batcher, training, view):
                        features.append(fused)
                truth = np.tile(labels[training].numpy(), views)
                head.fit(features, truth, weights["train"].numpy(), task.seed)
        except OSError as error:
            raise CovnetError(
                f"Cannot write the features to {folder}: {error.strerror}. Free some space."
            ) from error
        head.sharpness.fill_(1)
        logits = torch.cat([head(fused).cpu() for fused in _fused(task, batcher, validation, 0)])
        logits = head.calibrate(logits, labels[validation], weights["val"])
        return {name: value.cpu() for name, value in head.state_dict().items()}, logits.softmax(
            1
        ).numpy()

    state, probabilities = ranks.on_first_patiently(fit)
    head.load_state_dict(state)
    task.score(np.array(validation), probabilities)


def _fused(task: "Classifier", batcher: Batcher, rows: list[int], view: int) -> Iterator[Tensor]:
    """Yield what the head sees of some rows: as they are in view 0, augmented in the others."""
    runtime = task.runtime
    for start in ranks.progress(range(0, len(rows), _BATCH), f"View {view + 1}", "batch"):
        some = rows[start : start + _BATCH]
        if view:
            batch = batcher(some, derived_seed(task.seed, view, start)).on(runtime.device)
        else:
            batch = task.features.completed(batcher(some)).on(runtime.device)
        with runtime.inference():
            fused = task.model.network.fuse(batch.slices, batch.masks, batch.features)
        yield fused
