"""The model card. It holds counts and metrics, and no path, id or value of a table's cell."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd
from jinja2 import Environment, StrictUndefined

from covnet.data.labelling import class_sizes
from covnet.evaluation import summary
from covnet.evaluation.report.appendix import Appendix
from covnet.evaluation.report.methods import POOLINGS, describe, describe_adaptation
from covnet.evaluation.small_cells import public
from covnet.imaging.window import AIR
from covnet.inference.calibration import Calibration
from covnet.inference.predictor import Predictor


def model_card(
    model: Predictor,
    metrics: dict[str, Any] | None,
    appendix: Appendix,
    split: pd.DataFrame | None,
    licences: Sequence[str],
    *,
    onnx: bool,
    is_unfinished: bool,
) -> str:
    """Return the card as Markdown.

    Args:
        model: The model.
        metrics: Its run's `metrics.json`, if there is one.
        appendix: What else its run's report shows.
        split: The slices that the run used.
        licences: A sentence on each set of weights in the model.
        onnx: Whether `model.onnx` lies beside the card.
        is_unfinished: Whether the model comes from a run that was stopped.
    """
    source = Path(__file__).with_name("card.md.jinja").read_text(encoding="utf-8")
    environment = Environment(
        undefined=StrictUndefined, trim_blocks=True, keep_trailing_newline=True
    )
    environment.filters |= {"plain": _plain, "table": _table}
    metrics = metrics and _without_group_names(public(metrics))
    (low, high), decision = model.intake.hu_window, model.decision
    return environment.from_string(source).render(
        classes=model.classes,
        description=appendix.model or describe(model),
        training=appendix.training,
        folds=len(model.networks),
        adaptations=list(map(describe_adaptation, model.adaptations)),
        gains=metrics and summary.gain_table(metrics),
        pooling=POOLINGS[decision.aggregation],
        threshold=f"{decision.threshold:g}" if len(model.classes) == 2 else None,
        dataset=metrics["dataset"].replace("your own", "the authors' own")
        if metrics
        else "these slices",
        patients=summary.facts(metrics)["Patients"] if metrics else "counted as in the run",
        counts=None if split is None else _counts(split, model),
        record=metrics and summary.track_record(metrics),
        results=metrics and _results(metrics),
        slices=decision.slices,
        scans=decision.scans,
        is_calibrated={decision.slices, decision.scans} != {Calibration()},
        audited=bool(appendix.findings),
        flags=[finding for finding in appendix.findings if finding["flagged"]],
        licences=licences,
        onnx=onnx,
        is_unfinished=is_unfinished,
        attends=decision.aggregation == "attention",
        columns=[
            encoding.get("heading", name)
            for encoder in model.network.clinical.values()
            for name, encoding in encoder.encodings.items()
        ],
        size=model.canvas.size,
        pad=model.canvas.fit == "pad",
        low=low,
        high=high,
        floor=max(low, AIR),
    )


def _without_group_names(metrics: dict[str, Any]) -> dict[str, Any]:
    """Number the groups. A group's name is a value of the user's table, and can be a person's."""
    numbered = {str(n): group for n, group in enumerate(metrics.get("by_group", {}).values(), 1)}
    return metrics | {"by_group": numbered, "group": metrics.get("group") and "1"}


def _counts(split: pd.DataFrame, model: Predictor) -> list[list[str]]:
    sizes = class_sizes(split, model.classes, ordered=model.ordered)
    rows = [[str(name), *(f"{n:,}" for n in counts)] for name, counts in sizes.iterrows()]
    return [["class", *sizes.columns], *rows]


def _results(metrics: dict[str, Any]) -> list[list[str]]:
    names = summary.headline(metrics)
    rows = {f"by {level}": metrics[level] for level in summary.levels(metrics)}
    level = summary.levels(metrics)[0]
    for number, group in metrics["by_group"].items():
        rows[f"group {number} left out, by {level}"] = group[level]
    cells = [
        [title, *(summary.metric_text(row.get(n)) for n in names)] for title, row in rows.items()
    ]
    return [["", *map(summary.metric_title, names)], *cells]


def _plain(text: str) -> str:
    """Keep a user's words from becoming Markdown or HTML."""
    return re.sub(r"[\\`*\[\]<>|&~#]|(?<!\w)_|_(?!\w)", r"\\\g<0>", " ".join(text.split()))


def _table(rows: Sequence[Sequence[str]]) -> str:
    lines = [
        list(map(_plain, rows[0])),
        ["---"] * len(rows[0]),
        *(map(_plain, row) for row in rows[1:]),
    ]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
