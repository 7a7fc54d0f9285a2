"""What a reader can work out from the cohort's characteristics."""

import re
from itertools import combinations, product
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from covnet.data.cohort import Cohort
from covnet.evaluation.grouping import subgroups_of
from covnet.evaluation.report.study import characteristics


def cohort_of(labels, patients=None, origin="given", **columns):
    rows = range(len(labels))
    table = pd.DataFrame({"scan": [f"s{n}" for n in rows], "label": labels, "item": rows})
    table = table.assign(patient=table["scan"] if patients is None else patients, part="train")
    items = [SimpleNamespace(columns={k: str(v[n]) for k, v in columns.items()}) for n in rows]
    classes, store = tuple(sorted(set(labels))), SimpleNamespace(items=items)
    return Cohort("", classes, origin, store, (), frozenset(), table)


def shown(labels, named=("x",), **columns):
    rows = characteristics(cohort_of(labels, **columns), named, ordered=False)
    return {row[0]: row[1:] for row in rows[2:]}


def published(counts):
    """The table for (values, classes) counts. The last value is the missing one."""
    names = [*"ABCD"[: len(counts) - 1], ""]
    cells = [cell for cell, count in np.ndenumerate(counts) for _ in range(count)]
    return shown([f"c{c}" for _, c in cells], x=[names[v] for v, _ in cells])


def small_sums(counts):
    """Every set of values that one to four patients have, in one class or in all."""
    values, classes = map(range, counts.shape)
    subsets = (list(own) for size in values[1:] for own in combinations(values, size))
    places = (np.ix_(*pair) for pair in product(subsets, [*([c] for c in classes), list(classes)]))
    return [at for at in places if 0 < counts[at].sum() < 5 <= counts[:, at[1]].sum()]


def nearby(counts):
    """The tables with the same class sizes in which one to three patients have another value."""
    units = np.eye(counts.size, dtype=int).reshape(*counts.shape, *counts.shape)
    moves = [
        units[b, c] - units[a, c]
        for a, b, c in product(*map(range, (len(counts), *counts.shape)))
        if a != b
    ]
    layer, seen = [counts], {counts.tobytes()}
    for _ in range(3):
        tables = (table + move for table in layer for move in moves)
        fresh = {t.tobytes(): t for t in tables if t.min() >= 0 and t.tobytes() not in seen}
        seen |= fresh.keys()
        yield from (layer := list(fresh.values()))


def agrees(counts, table):
    """A quick check against the rows that name one value, before the whole table is compared."""
    for name, own in zip([*"ABCD"[: len(counts) - 1], "missing"], counts, strict=True):
        for text, count in zip(table.get(f"x: {name}", ()), [own.sum(), *own], strict=False):
            if text != "not shown" and int(text.split()[0]) != count:
                return False
    return True


@pytest.mark.parametrize("seed", range(40))
def test_no_small_count_can_be_worked_out(seed):
    """For each small sum, another cohort has another one and gives the very same table.

    So not even a reader who knows the code, and all values that occur, can be sure of it.
    """
    rng = np.random.default_rng(seed)
    counts = rng.choice([0, 1, 1, 2, 4, 5, 5, 6, 9, 14], (rng.integers(2, 5), rng.integers(2, 4)))
    counts[rng.integers(len(counts))] += 5
    counts[rng.integers(len(counts))] //= rng.choice([1, 4])
    counts[0] += counts.sum(0) == 0
    table, certain = published(counts), small_sums(counts)
    numbers = re.findall(r"(\d+) \(", str(table))
    assert min(map(int, numbers)) >= 5
    for other in nearby(counts):
        same = [at for at in certain if other[at].sum() == counts[at].sum()]
        if len(same) < len(certain) and agrees(other, table) and published(other) == table:
            certain = same
        if not certain:
            break
    assert not certain, (counts, table)


def test_large_cells_stay_beside_hidden_ones():
    assert published(np.array([[10, 20], [9, 1], [21, 19], [0, 0]])) == {
        "x: A": ["30 (38%)", "10 (25%)", "20 (50%)"],
        "x: B": ["10 (12%)", "not shown", "not shown"],
        "x: C": ["40 (50%)", "not shown", "not shown"],
    }
    assert published(np.array([[10, 10], [9, 10], [1, 0]])) == {
        "x: A": ["20 (50%)", "10 (50%)", "10 (50%)"],
        "x: B, other or missing": ["20 (50%)", "10 (50%)", "10 (50%)"],
    }


def test_a_mean_is_hidden_where_it_gives_a_few_patients_away():
    labels, spread = ["a"] * 20 + ["b"] * 20, list(range(1, 21))
    assert shown(labels, x=spread + spread) == {
        "x, mean (SD)": ["10.5 (5.84)", *["10.5 (5.92)"] * 2]
    }
    # The first class's mean would give one patient's value, and so would the other two means.
    assert shown(labels, x=[0] * 19 + [70] + spread)["x, mean (SD)"][1:] == ["not shown"] * 2
    # Three means would tell which class lacks a value.
    assert shown(labels, x=["", *spread[1:], *spread]) == {
        "x, mean (SD)": ["not shown", "11.0 (5.6)", "10.5 (5.9)"]
    }
    assert list(shown(labels, x=[0, 1] * 19 + [2, 1])) == ["x: 0", "x: 1 or more"]


def test_repeat_scans_count_once_or_as_scans_where_groups_are_inferred():
    labels, patients = list("aac" * 5 + "bbb" * 5), np.repeat(range(10), 3)
    given, inferred = (cohort_of(labels, patients, origin) for origin in ("given", "inferred"))
    assert characteristics(given, [], ordered=False)[1] == ["Patients", "10", "5", "5", "0"]
    assert characteristics(given, [], ordered=True)[1] == ["Patients", "10", "0", "5", "5"]
    assert characteristics(inferred, [], ordered=False)[1] == ["Scans", "30", "10", "15", "5"]


def test_many_scans_of_one_inferred_group_are_a_small_cell():
    values, patients = ["rare"] * 6 + ["usual"] * 24, [0] * 6 + list(range(1, 25))
    rows = characteristics(
        cohort_of(list("ab" * 15), patients, "inferred", x=values), "x", ordered=False
    )
    assert [row[0] for row in rows[2:]] == ["x: usual, other or missing"]


@pytest.mark.parametrize(
    ("numbers", "sizes"),
    [
        ([0] * 48 + list(range(1, 13)), {"0": 48, "1 or more": 12}),
        ([0] * 40 + list(range(1, 21)), {"0": 40, "1 to under 11": 10, "11 or more": 10}),
        ([*range(88, 100), *[100] * 48], {"under 100": 12, "100": 48}),
        ([*range(10), *[15] * 40, *range(21, 31)], {"under 10": 10, "15": 40, "20 or more": 10}),
        ([2019, 2020, 2021] * 5, {"2019": 5, "2020": 5, "2021": 5}),
        (
            [7.31, 7.33, 7.35, 7.36, 7.41, 7.44] * 3,
            {"under 7.34": 6, "7.34 to under 7.4": 6, "7.4 or more": 6},
        ),
        ([0] * 20 + [1, 2], {"any number": 22}),
    ],
)
def test_tied_and_close_numbers_fall_into_bins(numbers, sizes):
    names = subgroups_of(pd.Series(list(map(str, numbers))))
    assert names.astype(str).value_counts().to_dict() == sizes
