"""A trained model's results on rows of a manifest."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
import pandas as pd

from covnet import ranks
from covnet.data.batches import ordered_batches
from covnet.data.manifest import ROW_COLUMNS
from covnet.data.module import SliceData
from covnet.data.store import read_masks
from covnet.errors import CovnetError
from covnet.evaluation.decision import slice_table
from covnet.evaluation.mask_metrics import scan_counts, with_dice
from covnet.evaluation.overlap import overlap
from covnet.evaluation.results import Results
from covnet.imaging import read_scan
from covnet.models import FusionNetwork
from covnet.training.features import FeatureCache
from covnet.training.hardware import Runtime
from covnet.training.task import by_row
from covnet.training.trained import Masker, Predictor


def score(model: Predictor | Masker, data: SliceData, rows: list[int], runtime: Runtime) -> Results:
    """Predict each of the rows exactly once, shared among the ranks."""
    runtime.place(model.eval())
    table = data.manifest.loc[rows].reset_index(drop=True)
    about: dict[str, Any] = {
        "task": "segmentation" if isinstance(model, Masker) else "classification",
        "dataset": data.title,
        "protocol": data.protocol,
        "patients": data.patients,
        "fold": data.fold,
        "precision": runtime.precision,
    }
    if isinstance(model, Masker):
        slices = with_dice(_overlaps(model, data, table, runtime))
        return Results(about, slices, scan_counts(slices))
    classes = model.classes
    probabilities = np.mean([_probabilities(n, data, rows, runtime) for n in model.networks], 0)
    if not np.isfinite(probabilities).all():
        ranks.fail("The model's output is not finite. Try --trainer.precision=32-true.")
    slices = slice_table(table[ROW_COLUMNS], probabilities, classes)
    about |= {
        "classes": classes,
        "positive": classes[1] if len(classes) == 2 else None,
        "features": model.network.feature_counts,
        "decision": asdict(model.decision),
    }
    return Results(about, slices, model.decision.scan_table(slices, classes))


def _probabilities(
    network: FusionNetwork, data: SliceData, rows: Sequence[int], runtime: Runtime
) -> np.ndarray:
    features = FeatureCache(network, data, runtime)
    features.fill(rows)
    results = []
    for some in ranks.progress(ordered_batches(rows, data.batch_size), "Testing", "batch"):
        batch = features.slices[some]
        with runtime.inference():
            logits = network.classify(batch.slices.to(runtime.device), features.known(batch))
        results.append((batch.rows, logits.softmax(1).cpu().numpy()))
    return by_row(results)[1]


def _overlaps(
    model: Masker, data: SliceData, table: pd.DataFrame, runtime: Runtime
) -> pd.DataFrame:
    """Count agreeing pixels on each scan's own grid, with the masks that `segment` would write."""

    def count() -> dict[int, dict[str, int]]:
        counts: dict[int, dict[str, int]] = {}
        for number in ranks.progress(ranks.share(list(table["item"].unique())), "Testing", "file"):
            item = data.items[number]
            slices = read_scan(item.source).slices
            if not (truth := read_masks(item, slices)):
                raise CovnetError("This data has no masks to score. Use `covnet segment` on it.")
            with runtime.inference():
                marked = dict(zip(("lungs", "lesions"), model.segment(slices), strict=True))
            own = table[table["item"] == number]
            for row, index in zip(own.index, own["slice"], strict=True):
                counts[row] = {
                    f"{kind.removesuffix('s')}_{name}": value
                    for kind in truth
                    for name, value in overlap(marked[kind][index], truth[kind][index]).items()
                }
        return counts

    counts = {row: values for share in ranks.on_each(count) for row, values in share.items()}
    return table[["path", "slice", "scan", "patient"]].join(pd.DataFrame.from_dict(counts, "index"))
