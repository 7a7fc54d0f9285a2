"""A trained model's results on rows of a cohort."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from importlib.metadata import version
from typing import Any

import pandas as pd

from covnet.columns import find_column
from covnet.data.cohort import ROW_COLUMNS, Cohort
from covnet.data.given_masks import KINDS, read_masks
from covnet.data.labelling import labelled_scans
from covnet.data.splits import Splitter
from covnet.errors import CovnetError
from covnet.evaluation.flow import FlowCounter
from covnet.evaluation.grouping import categories_of
from covnet.evaluation.levels import LOCAL_FOLD
from covnet.evaluation.mask_metrics import with_dice
from covnet.evaluation.model_use import feature_counts, watching
from covnet.evaluation.overlap import overlap
from covnet.evaluation.results import Results
from covnet.evaluation.small_cells import divide
from covnet.inference import loop
from covnet.inference.predictor import Model, Predictor
from covnet.inference.runtime import Runtime
from covnet.process import ranks
from covnet.segmentation import Masker

_LIBRARIES = ("covnet", "torch", "pytorch-lightning", "timm", "kornia", "scikit-learn", "numpy")
_RESERVED_COLUMNS = (
    *ROW_COLUMNS,
    "predicted",
    "attention",
    "margin",
    "slices",
    "scans",
    "fold",
    LOCAL_FOLD,
)


def limited(rows: Sequence[int], batch_size: int, limit: float | None) -> list[int]:
    """Return the rows of a number of batches or, for a float, of a share of them.

    >>> limited(range(10), 4, 2), limited(range(10), 4, 0.5)
    ([0, 1, 2, 3, 4, 5, 6, 7], [0, 1, 2, 3])
    """
    if isinstance(limit, float) and limit > 0:
        limit = max(int(limit * -(-len(rows) // batch_size)), 1)
    return list(rows if limit is None else rows[: int(limit) * batch_size])


def score(
    model: Model,
    cohort: Cohort,
    rows: list[int],
    batch_size: int,
    runtime: Runtime,
    splitter: Splitter,
    *,
    of: int,
) -> Results:
    """Predict each of the rows exactly once, shared among the ranks.

    Args:
        model: The model.
        cohort: The slices.
        rows: Those to score.
        batch_size: How many at a time.
        runtime: The device and precision.
        splitter: What chose the rows.
        of: The size of the whole test set, which is more than the rows if they were limited.
    """
    runtime.place(model.eval())
    if isinstance(model, Masker):
        table = cohort.table.loc[rows].reset_index(drop=True)
        about = _about(model, cohort, rows, runtime, splitter)
        results = Results(about, with_dice(_overlaps(model, cohort, table, runtime)))
    else:
        with watching(model, len(rows)) as uses:
            answers = loop.for_rows(model, cohort, rows, batch_size, runtime)
        results = replace(results_of(model, cohort, answers, runtime, splitter), uses=uses)
    if len(rows) < of:
        results.about["unscored"] = of - len(rows)
    return results


def results_of(
    model: Predictor, cohort: Cohort, answers: loop.Rows, runtime: Runtime, splitter: Splitter
) -> Results:
    """Return the results for a cohort's rows, given with their probabilities and attention."""
    rows, classes = answers[0].tolist(), model.classes
    table = cohort.table.loc[rows, ROW_COLUMNS].reset_index(drop=True)
    slices = model.table(table, *answers[1:])
    taken = {*_RESERVED_COLUMNS, *slices}
    columns = cohort.columns.loc[rows].reset_index(drop=True)
    columns = columns.rename(columns=lambda name: f"{name}_" if name in taken else name)
    about = _about(model, cohort, rows, runtime, splitter) | {
        "classes": classes,
        "positive": classes[1] if len(classes) == 2 else None,
        "ordered": model.ordered,
        "columns": list(columns),
        "networks": len(model.networks),
        "features": feature_counts(model.network),
        "decision": model.decision.stored(),
    }
    if model.adaptations:
        about["adaptations"] = list(map(asdict, model.adaptations))
    return Results(about, slices.join(columns))


def _about(
    model: Model, cohort: Cohort, rows: list[int], runtime: Runtime, splitter: Splitter
) -> dict[str, Any]:
    """Return what `metrics.json` says of the data and the software, for any task."""
    counter = (
        FlowCounter(()) if isinstance(model, Masker) else FlowCounter(model.classes, model.ordered)
    )
    about: dict[str, Any] = {
        "task": "segmentation" if isinstance(model, Masker) else "classification",
        "dataset": cohort.title,
        "protocol": splitter.protocol,
        "patients": cohort.patients,
        "fold": splitter.fold,
        "group": splitter.group and cohort.column(splitter.group)[rows[0]],
        "flow": counter.flow(cohort.table, cohort.excluded, cohort.table.loc[rows]),
        "precision": runtime.precision,
        "versions": {name: version(name) for name in _LIBRARIES},
    }
    if splitter.group:
        about["group_column"] = find_column(splitter.group, cohort.headings)
        about["hidden_test_group"] = _is_test_group_hidden(cohort, splitter.group, counter)
    return about


def _is_test_group_hidden(cohort: Cohort, column: str, counter: FlowCounter) -> bool:
    """Say whether the table of all groups hides the tested group, or joins it with another."""
    table = cohort.table if counter.classes else cohort.table.assign(label="")
    scans = labelled_scans(table, counter.classes, ordered=counter.ordered)
    names = categories_of(cohort.column(column)[scans.index])
    is_tested = names == names[scans["scan"] == table["scan"][cohort.rows("test")[0]]].iloc[0]
    return not any(g.by_class and g.members.equals(is_tested) for g in divide(scans, names))


def _overlaps(model: Masker, cohort: Cohort, table: pd.DataFrame, runtime: Runtime) -> pd.DataFrame:
    """Count agreeing pixels on each scan's own grid, with the masks that `segment` would write."""

    def count() -> dict[int, dict[str, int]]:
        counts: dict[int, dict[str, int]] = {}
        for number in ranks.progress(ranks.share(list(table["item"].unique())), "Testing", "file"):
            item = cohort.items[number]
            scan = cohort.store.read(item)
            if not (truth := read_masks(item, scan)):
                raise CovnetError("This data has no masks to score. Use `covnet segment` on it.")
            with runtime.inference():
                marked = dict(zip(KINDS, model.segment(scan.slices), strict=True))
            item_rows = table[table["item"] == number]
            for row, index in zip(item_rows.index, item_rows["slice"], strict=True):
                counts[row] = {
                    f"{kind.removesuffix('s')}_{name}": value
                    for kind in truth
                    for name, value in overlap(marked[kind][index], truth[kind][index]).items()
                }
        return counts

    counts = {row: values for share in ranks.on_each(count) for row, values in share.items()}
    return table[["path", "slice", "scan", "patient"]].join(pd.DataFrame.from_dict(counts, "index"))
