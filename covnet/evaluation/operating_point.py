"""Sensitivity at a specificity that was fixed on validation."""

import math
from collections.abc import Sequence

import numpy as np
import pandas as pd

from covnet.evaluation.intervals import Figure, from_counts, undefined
from covnet.evaluation.metrics import probability_columns, ranked_classes

Cuts = tuple[float, ...] | None
"""The probability above which the positive class is flagged, or each of more classes."""

_NAMES = ("sensitivity_at_fixed_specificity", "specificity_reached")


def choose_cuts(validation: pd.DataFrame, classes: Sequence[str], specificity: float) -> Cuts:
    """Return the lowest cuts that reach a specificity, or None with too few negatives to tell."""
    cuts = []
    for name in ranked_classes(classes):
        negatives = np.sort(validation[f"p_{name}"][validation["label"] != name])
        needed = math.ceil(round(specificity * len(negatives), 9))
        if needed == len(negatives):
            return None
        cuts.append(float(negatives[needed - 1]))
    return tuple(cuts)


def at_cuts(table: pd.DataFrame, classes: Sequence[str], cuts: Sequence[Cuts]) -> dict[str, Figure]:
    """Return the sensitivity, and the specificity really reached, given the cuts of each row."""
    if any(some is None for some in cuts):
        return dict.fromkeys(_NAMES, undefined("too few negatives in validation"))
    ranked = ranked_classes(classes)
    flagged = table[probability_columns(ranked)].to_numpy() > np.array(cuts)
    positive = np.column_stack([table["label"] == name for name in ranked])
    patient, names = pd.factorize(table["patient"])
    figures = {}
    for name, among, kind in zip(
        _NAMES, (positive, ~positive), ("positive", "negative"), strict=True
    ):
        counts = np.zeros((len(names), len(ranked), 2))
        np.add.at(counts, patient, np.dstack([among & (flagged == positive), among]))
        figures[name] = from_counts(
            counts,
            lambda c: (c[..., 0] / c[..., 1]).mean(-1),
            counts[..., 1].sum(1),
            f"no {kind} slice",
        ).figure()
    return figures
