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
    """Yield each batch's rows, and its (B, networks, classes + 1) probabilities and attention."""
    for loaded in batches:
        batch = loaded.on(runtime.device)
        with runtime.inference():
            each = model.each(batch.slices, batch.masks, batch.features, batch.columns).cpu()
        probabilities = torch.cat([each[..., :-1].softmax(2), each[..., -1:]], 2)
        if not probabilities.isfinite().all():
            raise CovnetError(
                "The model's output is not finite. Use full precision, which is called 32-true."
            )
        yield batch.rows, probabilities.numpy()


def by_row(shares: Iterable[Iterable[Rows]]) -> Rows:
    """Join the batches of all ranks, with each row once and in order."""
    batches = [batch for share in shares for batch in share]
    rows, first = np.unique(np.concatenate([rows for rows, _ in batches]), return_index=True)
    return rows, np.concatenate([values for _, values in batches])[first]


def for_rows(
    model: Predictor, cohort: Cohort, rows: Sequence[int], batch_size: int, runtime: Runtime
) -> np.ndarray:
    """Return the answers for a cohort's rows, which the ranks share."""
    features = FeatureCache(model, cohort, rows, runtime)
    batches = ranks.progress(OrderedBatches(features.batcher, rows, batch_size), "Testing", "batch")
    completed = map(features.completed, batches)
    return by_row(ranks.on_each(lambda: list(answer(model, completed, runtime))))[1]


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
        own = {kind: model.canvas(mask[rows, None].float()) for kind, mask in given.items()}
        values = {name: np.full(len(rows), value, object) for name, value in columns.items()}
        yield Batch(rows.numpy(), on_canvas, rows, model.network.masks(on_canvas, own), values, {})
