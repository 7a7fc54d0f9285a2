"""Fitting a head once, in place of training it. This needs no Trainer."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from covnet.data.batches import Batcher, derived_seed
from covnet.data.cohort import Cohort
from covnet.data.needs import Needs
from covnet.errors import CovnetError
from covnet.imaging.identifiers import identifier
from covnet.inference.predictor import Predictor
from covnet.models.fitted import FeatureFile, FittedHead
from covnet.process import ranks
from covnet.training.history import Record
from covnet.training.preparation import Prepared, head_labels, slice_metrics

_BATCH = 32


def check_size(model: Predictor, needs: Needs, slices: int, views: int) -> None:
    """Refuse a training set that a model's head cannot be fitted to."""
    if not isinstance(head := model.network.head, FittedHead):
        return
    if views > 1 and needs.augment is None:
        ranks.fail("data.views above 1 needs model.augmentation. Set --data.views=1.")
    if slices * views > head.max_examples:
        ranks.fail(
            f"The {head.spec.kind} head takes at most {head.max_examples:,} training slices, and "
            f"this data gives {slices * views:,} or more. Use --model.head.kind=logistic or "
            "linear_svm, or fewer --data.views."
        )


def fit_head(prepared: Prepared, needs: Needs, seed: int, scratch: Path) -> Record:
    """Fit on the training set and calibrate on validation. One rank fits, and all get the head.

    Args:
        prepared: The model, with its features.
        needs: What the model asks of the data, including any augmentation.
        seed: The seed of the augmentation and of the estimator.
        scratch: A folder with room for the features. A node's /tmp may be small or in memory.

    Returns:
        The loss and the metrics on the validation set.
    """
    model, cohort = prepared.model, prepared.data.cohort
    head = model.network.head
    assert isinstance(head, FittedHead)
    check_size(model, needs, len(cohort.rows("train")), prepared.data.views)
    batcher = Batcher(cohort, needs)

    def fused(part: str, view: int) -> Iterator[Tensor]:
        """Yield what the head sees: the slices as they are in view 0, augmented in the others."""
        rows = cohort.rows(part)
        for start in ranks.progress(range(0, len(rows), _BATCH), f"View {view + 1}", "batch"):
            batch_rows = rows[start : start + _BATCH]
            if view:
                batch = batcher(batch_rows, derived_seed(seed, view, start))
            else:
                batch = prepared.features.batch_of(batch_rows)
            yield prepared.runtime.apply(model.network.fuse, batch)

    def fit_and_validate() -> tuple[dict[str, Tensor], Tensor, Tensor]:
        views = (batch for view in range(prepared.data.views) for batch in fused("train", view))
        try:
            _fit_estimator(head, prepared, views, seed, scratch)
        except OSError as error:
            raise CovnetError(
                f"Cannot write the features to {scratch}: {error.strerror}. Free some space."
            ) from error
        logits, attention = _fit_temperature(head, prepared, fused("val", 0))
        return {name: value.cpu() for name, value in head.state_dict().items()}, logits, attention

    state, logits, attention = ranks.on_first_patiently(fit_and_validate)
    head.load_state_dict(state)
    rows = np.array(cohort.rows("val"))
    answers = logits.softmax(1).numpy(), attention.numpy()
    prepared.decide(rows, *answers)
    labels = cohort.labels[rows]
    losses = torch.nn.functional.cross_entropy(logits, labels, reduction="none")
    loss = (losses * prepared.balance.weights(labels)[labels]).mean().item()
    scores = {"loss": loss, **slice_metrics(model, cohort, rows, *answers)}
    return {f"val/{name}": value for name, value in scores.items()}


def _scan_numbers(cohort: Cohort, part: str) -> np.ndarray:
    return np.asarray(pd.factorize(cohort.table["scan"][cohort.rows(part)])[0])


def _fit_estimator(
    head: FittedHead, prepared: Prepared, batches: Iterator[Tensor], seed: int, scratch: Path
) -> None:
    network, data = prepared.model.network, prepared.data
    labels, scans = (
        head_labels(prepared.model, data.cohort, "train"),
        _scan_numbers(data.cohort, "train"),
    )
    groups = np.tile(_independent_groups(data.cohort, data.group), data.views)
    # Each view of a scan is an example of its own.
    examples = np.concatenate([scans * data.views + view for view in range(data.views)])
    row_labels = np.tile(labels[scans] if network.attends else labels, data.views)
    blocks = list(network.feature_counts.values()) if network.is_concatenated else []
    with tempfile.TemporaryFile(dir=scratch if scratch.is_dir() else None) as file:
        features = FeatureFile(file, network.width, groups, examples, blocks)
        for batch in batches:
            features.append(batch)
        head.fit(features, row_labels, prepared.balance.weights(labels).numpy(), seed)


def _fit_temperature(
    head: FittedHead, prepared: Prepared, batches: Iterator[Tensor]
) -> tuple[Tensor, Tensor]:
    """Set the head's temperature, and return the validation slices' logits and attention."""
    network, cohort = prepared.model.network, prepared.data.cohort
    head.inverse_temperature.fill_(1)
    outputs = zip(*map(network.decide, batches), strict=True)
    logits, attention = (torch.cat(values).cpu() for values in outputs)
    labels, pooled = head_labels(prepared.model, cohort, "val"), logits
    if network.attends:
        scans = torch.from_numpy(_scan_numbers(cohort, "val"))
        members = (scans == scan for scan in range(len(labels)))
        pooled = torch.stack([attention[rows].softmax(0) @ logits[rows] for rows in members])
    # The classes count here as they did when the head was fitted.
    weights = torch.from_numpy(prepared.learnt_shares) / prepared.balance.counts(labels)
    head.fit_temperature(pooled, labels, weights)
    return logits * head.inverse_temperature.cpu(), attention


def _independent_groups(cohort: Cohort, column: str | None) -> np.ndarray:
    """Return the hospital of each training row if each class has several, or else its patient.

    A penalty that is chosen across hospitals is the one that suits the next hospital.
    """
    rows, name = cohort.rows("train"), column or "source"
    groups = cohort.table["patient"][rows]
    if column or name in cohort.headings:
        hospitals = cohort.column(name)[rows].map(identifier)
        if hospitals.groupby(cohort.table["label"][rows]).nunique().min() > 1:
            groups = hospitals
    return np.asarray(pd.factorize(groups)[0])
