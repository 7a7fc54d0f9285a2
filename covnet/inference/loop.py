"""The one loop over batches, behind testing, `evaluate`, `adapt` and `predict`."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from covnet.data.batches import Batch, OrderedBatches
from covnet.data.cohort import Cohort
from covnet.errors import CovnetError
from covnet.inference.features import FeatureCache
from covnet.inference.predictor import Predictor
from covnet.inference.runtime import Runtime
from covnet.models.network import Output
from covnet.process import ranks

_SCAN_BATCH = {"cpu": 4, "cuda": 32}

Rows = Sequence[np.ndarray]
"""Row numbers, followed by any arrays with a value for each."""


def answer(model: Predictor, runtime: Runtime, batch: Batch) -> Rows:
    """Return a batch's rows, its (B, networks, classes) probabilities and its (B,) attention."""
    logits, attention = checked(runtime.apply(model.each, batch))
    return batch.rows, logits.softmax(2).numpy(), attention.mean(1).numpy()


def checked(output: Output) -> Output:
    """Return the networks' output on the CPU, or refuse it if it is not finite."""
    logits, attention = (values.cpu() for values in output)
    if not (logits.softmax(2).isfinite().all() and attention.isfinite().all()):
        raise CovnetError(
            "The model's output is not finite. Use full precision, which is called 32-true."
        )
    return Output(logits, attention)


def by_row(shares: Iterable[Iterable[Rows]]) -> Rows:
    """Join the batches of all ranks, with each row once and in order."""
    arrays = list(map(np.concatenate, zip(*chain.from_iterable(shares), strict=True)))
    first = np.unique(arrays[0], return_index=True)[1]
    return [values[first] for values in arrays]


def for_rows(
    model: Predictor,
    cohort: Cohort,
    rows: Sequence[int],
    batch_size: int,
    runtime: Runtime,
    step: Callable[[Predictor, Runtime, Batch], Rows] = answer,
) -> Rows:
    """Apply a step to some rows of a cohort, which the ranks share."""
    features = FeatureCache(model, cohort, rows, runtime)
    batches = ranks.progress(OrderedBatches(features.batcher, rows, batch_size), "Scoring", "batch")
    completed = map(features.completed, batches)
    return by_row(ranks.on_each(lambda: [step(model, runtime, batch) for batch in completed]))


def scan_batches(
    model: Predictor,
    slices: Tensor,
    given: Mapping[str, Tensor],
    columns: Mapping[str, str],
    runtime: Runtime,
) -> Iterator[Batch]:
    """Yield one scan in batches.

    Args:
        model: The model, on the runtime's device.
        slices: (N, 1, H, W) of any size.
        given: Their own (N, H, W) `lungs` and `lesions`, for a model that needs them.
        columns: The scan's value in each column of a table.
        runtime: The device and precision.
    """
    parts = torch.arange(len(slices)).split(_SCAN_BATCH[runtime.device.type])
    for rows in ranks.progress(parts, "Slices", "batch"):
        on_canvas = model.canvas(slices[rows]).to(runtime.device)
        masks = {kind: model.canvas(mask[rows, None].float()) for kind, mask in given.items()}
        values = {name: np.full(len(rows), value, object) for name, value in columns.items()}
        yield Batch(
            rows.numpy(), on_canvas, rows, model.network.masks(on_canvas, masks), values, {}
        )
