"""Whether a cross-validation's folds test every slice exactly once."""

from collections.abc import Sequence

import pandas as pd

SLICE = ["path", "slice"]
HELD_OUT = "held_out"
"""The part of rows that a fold neither trains, validates nor tests on."""


def coverage_fault(splits: Sequence[pd.DataFrame], *, by_group: bool) -> str | None:
    """Say which slices the folds' splits test twice or never, if any.

    The data's own test set is not due, except by group. Nor is a slice that only some folds have,
    since each may choose open slices by its own rule.

    >>> split = pd.DataFrame({"path": ["a", "b"], "slice": 0, "part": ["test", "train"]})
    >>> coverage_fault([split], by_group=False)
    'no fold tests 1 slice(s), such as one of b'
    """
    rows = pd.concat([split[[*SLICE, "part"]] for split in splits])
    rows = rows.assign(splits=1, tests=rows["part"] == "test", uses=rows["part"] != HELD_OUT)
    counts = rows.groupby(SLICE)[["splits", "tests", "uses"]].sum()
    due = (counts["splits"] == len(splits)) & ((counts["uses"] > 0) | by_group)
    faults = {
        "several folds test": counts.index[counts["tests"] > 1],
        "no fold tests": counts.index[due & (counts["tests"] == 0)],
    }
    for fault, slices in faults.items():
        if len(slices):
            return f"{fault} {len(slices):,} slice(s), such as one of {slices[0][0]}"
    return None
