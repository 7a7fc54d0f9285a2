"""The one loop over batches, behind testing, `evaluate` and `predict`."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from covnet import ranks
from covnet.data.batches import Batch, OrderedBatches
from covnet.data.cohort import Cohort
from covnet.errors import CovnetError
from covnet.inference.features import FeatureCache
from covnet.inference.predictor import Predictor
from covnet.inference.runtime import Runtime

_SCAN_BATCH = {"cpu": 4, "cuda": 32}

Rows = tuple[np.ndarray, np.ndarray]
"""Row numbers, and the values for them."""


def answer(model: Predictor, batches: Iterable[Batch], runtime: Runtime) -> Iterator[Rows]:
    """Yield each batch's rows, and its (B, networks, classes) probabilities."""
    for loaded in batches:
        batch = loaded.on(runtime.device)
        with runtime.inference():
            probabilities = model.each(batch.slices, batch.masks, batch.features).softmax(2).cpu()
        if not probabilities.isfinite().all():
            raise CovnetError("The model's output is not finite. Try the precision 32-true.")
        yield batch.rows, probabilities.numpy()


def by_row(shares: Iterable[Iterable[Rows]]) -> Rows:
    """Join the batches of all ranks, with each row once and in order."""
    batches = [batch for share in shares for batch in share]
    rows, first = np.unique(np.concatenate([rows for rows, _ in batches]), return_index=True)
    return rows, np.concatenate([values for _, values in batches])[first]


def for_rows(
    model: Predictor, cohort: Cohort, rows: Sequence[int], batch_size: int, runtime: Runtime
) -> np.ndarray:
    """Return the (rows, networks, classes) probabilities of a cohort's rows, shared among ranks."""
    features = FeatureCache(model, cohort, rows, runtime)
    batches = ranks.progress(OrderedBatches(features.batcher, rows, batch_size), "Testing", "batch")
    completed = map(features.completed, batches)
    return by_row(ranks.on_each(lambda: list(answer(model, completed, runtime))))[1]


def for_slices(
    model: Predictor, slices: Tensor, given: Mapping[str, Tensor], runtime: Runtime
) -> np.ndarray:
    """Return the (N, networks, classes) probabilities of (N, 1, H, W) slices of any size.

    Args:
        model: The model, on the runtime's device.
        slices: The slices.
        given: Their own (N, H, W) `lungs` and `lesions`, for a model that needs them.
        runtime: The device and precision.
    """

    def batch(rows: Tensor) -> Batch:
        on_canvas = model.canvas(slices[rows]).to(runtime.device)
        own = {kind: model.canvas(mask[rows, None].float()) for kind, mask in given.items()}
        return Batch(rows.numpy(), on_canvas, rows, model.network.masks(on_canvas, own), {}, {})

    parts = torch.arange(len(slices)).split(_SCAN_BATCH[runtime.device.type])
    return by_row([answer(model, map(batch, ranks.progress(parts, "Slices", "batch")), runtime)])[1]
