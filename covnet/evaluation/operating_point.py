"""Sensitivity at a specificity that was fixed on validation."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from covnet.evaluation.intervals import Metric, from_counts, typical_size, undefined
from covnet.inference.decision import Cuts
from covnet.inference.table import probability_columns, ranked_classes

_NAMES = ("sensitivity_at_fixed_specificity", "specificity_reached")


def at_cuts(table: pd.DataFrame, classes: Sequence[str], cuts: Sequence[Cuts]) -> dict[str, Metric]:
    """Return the sensitivity, and the specificity really reached, given the cuts of each row."""
    if any(some is None for some in cuts):
        return dict.fromkeys(_NAMES, undefined("too few negatives in validation"))
    ranked = ranked_classes(classes)
    flagged = table[probability_columns(ranked)].to_numpy() > np.array(cuts)
    positive = np.column_stack([table["label"] == name for name in ranked])
    patient, names = pd.factorize(table["patient"])
    metrics = {}
    for name, among, kind in zip(
        _NAMES, (positive, ~positive), ("positive", "negative"), strict=True
    ):
        counts = np.zeros((len(names), len(ranked), 2))
        np.add.at(counts, patient, np.dstack([among & (flagged == positive), among]))
        # One more patient of any class is flagged rightly in all their rows, or in none.
        kinds = np.unique(among, axis=0) * typical_size(counts[..., 1])
        possible = np.concatenate([kinds[..., None] * outcome for outcome in ([0, 1], [1, 1])])
        metrics[name] = from_counts(
            counts, lambda c: (c[..., 0] / c[..., 1]).mean(-1), possible, f"no {kind} slice"
        ).metric()
    return metrics
