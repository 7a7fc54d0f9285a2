"""Fitting a head once, in place of training it."""

import tempfile
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from covnet import ranks
from covnet.errors import CovnetError
from covnet.models.fitted import FeatureFile, FittedHead
from covnet.training.checkpoint import write_checkpoint
from covnet.training.classifier import Classifier
from covnet.training.hardware import Runtime
from covnet.training.run_folder import RunFolder
from covnet.training.trained import as_checkpoint

_BATCH = 32


def fit_head(task: Classifier, runtime: Runtime, run: RunFolder) -> None:
    """Fit on the training part, calibrate on validation, and write both checkpoints.

    Only this process's model is fitted; the other ranks read the checkpoint.
    """
    head, data = task.model.eval().network.head, task.data
    assert isinstance(head, FittedHead)
    training, validation = data.rows("train"), data.rows("val")
    try:
        with tempfile.TemporaryFile(dir=run.path) as file:
            features = FeatureFile(file, sum(task.model.network.feature_counts.values()))
            for view in range(data.views):
                for batch in _fused(task, runtime, training, view):
                    features.append(batch)
            labels = np.tile(task.labels[training].numpy(), data.views)
            head.fit(features, labels, task.class_weights["train"].numpy(force=True), task.seed)
    except OSError as error:
        raise CovnetError(
            f"Cannot write the training features to {run.path}: {error.strerror}. Free some space."
        ) from error
    logits = torch.cat([head(batch).cpu() for batch in _fused(task, runtime, validation, 0)])
    truth, weights = task.labels[validation], task.class_weights["val"].cpu()
    logits = head.calibrate(logits, truth, weights)
    scores = task.score(np.array(validation), logits.softmax(1).numpy())
    scores["loss"] = torch.nn.functional.cross_entropy(logits, truth, weights).item()
    record = {"epoch": 0, **{f"val/{name}": value for name, value in scores.items()}}
    for path in (run.best, run.last):
        write_checkpoint(as_checkpoint(task.model) | {"history": [record]}, path)


def _fused(task: Classifier, runtime: Runtime, rows: list[int], view: int) -> Iterator[Tensor]:
    """Yield what the head sees of some rows: as they are in view 0, augmented in the others."""
    network, slices = task.model.network, task.data.slices()
    task.reseed(view)
    for start in ranks.progress(range(0, len(rows), _BATCH), f"View {view + 1}", "batch"):
        batch = slices[rows[start : start + _BATCH]]
        with runtime.inference():
            pictures = batch.slices.to(runtime.device)
            if view:
                fused = network.fuse(task.augmented(pictures))
            else:
                fused = network.fuse(pictures, task.features.known(batch))
        yield fused
