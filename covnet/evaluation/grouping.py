"""A column's values as a few named groups: its categories, or ranges of its numbers."""

import math
from itertools import combinations, count, pairwise

import numpy as np
import pandas as pd

from covnet.columns import MIN_PATIENTS, categories, is_numeric, number

MISSING, SEVERAL = "missing", "several values"
_BINS = 3


def numbers_of(values: pd.Series) -> pd.Series:
    """Return a column's numbers, with NaN for all else."""
    return values.map(lambda text: math.nan if (n := number(text)) is None else n).astype(float)


def subgroups_of(values: pd.Series) -> pd.Series:
    """Name each value's group. The order of the groups does not depend on that of the rows.

    >>> subgroups_of(pd.Series(["0"] * 30 + list("123456") + ["-"])).unique().tolist()
    ['0', '1 or more', 'missing']
    """
    if not is_numeric(values):
        return categories_of(values)
    bins, order = _binned(numbers_of(values))
    if (has_several := values == SEVERAL).any():
        bins, order = bins.mask(has_several, SEVERAL), [*order, SEVERAL]
    return _categorical(bins, order)


def categories_of(values: pd.Series) -> pd.Series:
    """Name each value's category by its commonest spelling. Numbers are categories too."""
    meanings = values.map(categories(values))
    spellings = {
        meaning: str(cells.mode().min()) for meaning, cells in values.groupby(meanings) if meaning
    }
    return _categorical(meanings.map(spellings).astype(object), list(spellings.values()))


def _categorical(names: pd.Series, order: list[str]) -> pd.Series:
    kind = pd.CategoricalDtype([*(name for name in order if name != MISSING), MISSING])
    return names.fillna(MISSING).astype(kind)


def _binned(numbers: pd.Series) -> tuple[pd.Series, list[str]]:
    edges = [-math.inf, *_edges(np.sort(numbers.dropna())), math.inf]
    names = [
        _title(low, high, numbers[numbers.between(low, high, "left")])
        for low, high in pairwise(edges)
    ]
    return pd.cut(numbers, edges, right=False, labels=names).astype(object), names


def _title(low: float, high: float, numbers: pd.Series) -> str:
    if numbers.nunique() == 1:
        return f"{numbers.iloc[0]:.12g}"
    if math.isinf(low):
        return "any number" if math.isinf(high) else f"under {high:.12g}"
    return f"{low:.12g} or more" if math.isinf(high) else f"{low:.12g} to under {high:.12g}"


def _edges(ordered: np.ndarray) -> list[float]:
    """Cut sorted numbers into three bins of similar size or, where ties forbid that, into two."""
    total, marks = len(ordered), np.quantile(ordered, np.linspace(0, 1, 61), method="lower")
    places = {int(at) for side in ("left", "right") for at in ordered.searchsorted(marks, side)}
    for bins, least in ((_BINS, max(MIN_PATIENTS, total / (2 * _BINS))), (2, MIN_PATIENTS)):
        sizes = {cut: np.diff([0, *cut, total]) for cut in combinations(sorted(places), bins - 1)}
        if allowed := [cut for cut, counts in sizes.items() if counts.min() >= least]:
            best = min(allowed, key=lambda cut: sizes[cut] @ sizes[cut])
            return [_roundest(float(ordered[at - 1]), float(ordered[at])) for at in best]
    return []


def _roundest(above: float, up_to: float) -> float:
    """Return a number in a range with as few digits as possible.

    >>> _roundest(38, 43), _roundest(7.38, 7.41), _roundest(2020, 2021)
    (40.0, 7.4, 2021.0)
    """
    coarsest = -math.ceil(math.log10(max(abs(above), abs(up_to))))
    middle = (above + up_to) / 2
    tried = (round(n, digits) for digits in count(coarsest) for n in (middle, up_to))
    return next(n for n in tried if above < n <= up_to) + 0.0  # never minus zero
