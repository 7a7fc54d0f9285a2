"""The results for each value of a column."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd

from covnet.columns import category, is_numeric, number
from covnet.evaluation.intervals import undefined
from covnet.evaluation.metrics import estimates

BY_SUBGROUP = ("auc", "accuracy", "sensitivity", "specificity")
_MIN_PATIENTS = 5
_BINS = 3


def subgroups_of(values: pd.Series) -> pd.Series:
    """Name each value's subgroup, in their order. Numbers fall into three bins of similar size."""
    if not is_numeric(values):
        first = {category(text): text for text in values[::-1]} | {"": "missing"}
        names = values.map(category).map(first)
        return names.astype(
            pd.CategoricalDtype(sorted(set(names), key=lambda n: (n == "missing", n)))
        )
    numbers = values.map(lambda text: math.nan if (n := number(text)) is None else n).astype(float)
    inner = numbers.quantile(np.arange(1, _BINS) / _BINS)
    edges = sorted({float(f"{edge:.2g}" if edge < 100 else f"{edge:.3g}") for edge in inner})
    labels = [f"under {edges[0]:g}", *(f"{a:g} to under {b:g}" for a, b in pairwise(edges))]
    bins = pd.cut(
        numbers,
        [-math.inf, *edges, math.inf],
        right=False,
        labels=[*labels, f"{edges[-1]:g} or more"],
    )
    return bins.cat.add_categories("missing").fillna("missing")


def by_subgroup(patients: pd.DataFrame, column: str, classes: Sequence[str]) -> dict[str, Any]:
    """Return the number of patients and the main metrics, for each subgroup of a column."""
    found = {}
    for name, own in patients.groupby(subgroups_of(patients[column]), observed=True):
        metrics = dict.fromkeys(BY_SUBGROUP, undefined(f"fewer than {_MIN_PATIENTS} patients"))
        if (count := own["patient"].nunique()) >= _MIN_PATIENTS:
            each = estimates(own, classes)
            metrics = {metric: each[metric].metric() for metric in BY_SUBGROUP}
        found[str(name)] = {"patients": int(count), **metrics}
    return found
