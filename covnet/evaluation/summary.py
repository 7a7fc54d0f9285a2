"""Figures in words, for the terminal and the report."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from covnet.evaluation.intervals import Figure

_HEADLINE = ("accuracy", "auc", "sensitivity", "specificity")
_PROTOCOLS = {
    "patient": "patient (no patient is in two sets)",
    "published": "published (split by slice: a patient's slices may lie in both training and "
    "test, so these figures overstate what new patients would get)",
    "external": "external (other data than the model was trained on)",
}
_PATIENTS = {
    "given": "given by the data",
    "inferred": "inferred from file order and picture likeness",
}


def metric_title(name: str) -> str:
    """Return a metric's name as people write it.

    >>> metric_title("auc"), metric_title("mean_lesion_dice")
    ('AUC', 'mean lesion Dice')
    """
    words = {
        "youden": "Youden's index",
        "brier": "Brier score",
        "auc": "AUC",
        "ppv": "PPV",
        "npv": "NPV",
        "f1": "F1",
        "iou": "IoU",
        "dice": "Dice",
    }
    return " ".join(words.get(word, word) for word in name.split("_"))


def figure_text(figure: Figure | None) -> str:
    """Return a figure with its interval.

    >>> figure_text({"value": 0.8, "low": 0.7, "high": 0.9})
    '0.800 (0.700–0.900)'
    """
    if figure is None:
        return ""
    if figure["value"] is None:
        return f"not defined: {figure['reason']}"
    if figure["low"] is None:
        return f"{figure['value']:.3f} ({figure['reason']})"
    to = " to " if figure["low"] < 0 else "–"
    return f"{figure['value']:.3f} ({figure['low']:.3f}{to}{figure['high']:.3f})"


def facts(metrics: dict[str, Any]) -> dict[str, str]:
    """Return what a reader needs to know beside the figures."""
    counts = metrics["counts"]
    size = (
        f"{counts['slices']:,} slices, {counts['scans']:,} scans, {counts['patients']:,} patients"
    )
    lines = {"Data": metrics["dataset"], "Tested on": size}
    if "folds" in metrics:
        lines["Tested on"] += f", pooled over {len(metrics['folds'])} folds"
    if metrics.get("group"):
        lines["Tested on"] += f", all of the group {metrics['group']}"
    if metrics.get("left_out"):
        lines["Left out"] = (
            f"{metrics['known_patients']:,} patients ({metrics['left_out']:,} slices) that the "
            "model was trained on"
        )
    lines["Protocol"] = _PROTOCOLS[metrics["protocol"]]
    lines["Patients"] = _PATIENTS[metrics["patients"]]
    if metrics.get("positive"):
        lines["Positive class"] = metrics["positive"]
    elif "classes" in metrics:
        lines["Classes"] = f"{', '.join(metrics['classes'])} (figures are means over classes)"
    if counts := metrics.get("features"):
        lines["Features"] = " + ".join(f"{count:,} ({key})" for key, count in counts.items())
    if decision := metrics.get("decision"):
        lines["Scan rule"] = f"{metric_title(decision['pooling'])} of its slices"
        if metrics.get("positive"):
            lines["Scan rule"] += f", positive above {decision['threshold']:g}"
    return lines


def warnings(metrics: dict[str, Any]) -> list[str]:
    """Return what a reader must not miss."""
    found = []
    if metrics["protocol"] == "published":
        found.append("This split is by slice. The results do not hold for new patients.")
    if metrics.get("unscored"):
        found.append(f"limit_test_batches left {metrics['unscored']:,} test slices unscored.")
    if metrics["task"] != "classification":
        return found
    auc = metrics["slice"]["auc"]
    if auc["low"] is not None and auc["low"] <= 0.5:
        found.append(
            "This model is no better than chance, as far as its test set can show: the interval "
            f"of its AUC, {figure_text(auc)}, reaches down to 0.5 or below."
        )
    for fold in metrics.get("folds", [metrics]):
        if fold.get("group") and fold["slice"]["auc"]["value"] is None:
            found.append(
                f"The group {fold['group']} has {fold['slice']['auc']['reason']}, so it has no AUC "
                "of its own. Where a group has one class only, a model can learn the group in "
                "place of the disease."
            )
    return found


def track_record(metrics: dict[str, Any]) -> str:
    """Return a classifier's test results in a few sentences, to stand beside its answers."""
    results = ", ".join(
        f"{metric_title(n)} {figure_text(metrics['scan'][n])}" for n in _HEADLINE[1:]
    )
    by_group = any(fold.get("group") for fold in metrics.get("folds", [metrics]))
    where = "groups that it had not seen" if by_group else "the source that it was trained on"
    counts = metrics["counts"]
    tested = f"On {counts['scans']:,} test scans from {where}, this model had {results}."
    return " ".join([tested, *warnings(metrics)])


def text_table(rows: Sequence[Sequence[str]]) -> str:
    """Lay out rows in columns."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("   ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def summary(metrics: dict[str, Any]) -> str:
    """Return the few lines that end a command."""
    names = _HEADLINE if metrics["task"] == "classification" else list(metrics["slice"])
    rows = [("", "by slice", "by scan")] + [
        (metric_title(n), figure_text(metrics["slice"][n]), figure_text(metrics["scan"].get(n)))
        for n in names
    ]
    context = [f"{key + ':':<16}{value}" for key, value in facts(metrics).items()]
    tables = [text_table(rows)]
    if groups := [fold for fold in metrics.get("folds", []) if fold.get("group")]:
        names = ("auc", "balanced_accuracy") if "classes" in metrics else list(metrics["slice"])[:2]
        by_group = [(g["group"], *(figure_text(g["slice"][n]) for n in names)) for g in groups]
        tables += ["", text_table([("left out, by slice", *map(metric_title, names)), *by_group])]
    notes = [f"\n{warning}" for warning in warnings(metrics)]
    return "\n".join([*tables, "In brackets: 95 % intervals over patients.", "", *context, *notes])


def comparison_summary(table: pd.DataFrame, level: str, margin: float) -> str:
    """Return a comparison's table, with what it takes to read it."""

    def seeded(name: str, seeds: int) -> str:
        return f"{name} ({seeds} seeds)" if seeds > 1 else name

    records = table.to_dict("records")
    rows = [("", f"by {level}", "own", "baseline", "difference", "verdict")]
    for row in records:
        texts = {
            key: "" if pd.isna(row[key]) else f"{row[key]:{'' if 'value' in key else '+'}.3f}"
            for key in ("value", "baseline_value", "difference", "low", "high")
        }
        interval = f" ({texts['low']} to {texts['high']})" if texts["low"] else ""
        rows.append(
            (
                seeded(row["model"], row["seeds"]),
                metric_title(row["metric"]),
                texts["value"],
                texts["baseline_value"],
                texts["difference"] + interval,
                row["verdict"] + f" within {margin:g}" * (row["verdict"] == "equal"),
            )
        )
    lines = [
        f"Baseline: {seeded(records[0]['baseline'], records[0]['baseline_seeds'])}\n",
        text_table(rows),
        "\nIn brackets: intervals over patients, which hold together with 95 %.",
    ]
    if (table[["seeds", "baseline_seeds"]] == 1).any(axis=None):
        lines.append("With one seed, a verdict holds for the trained model and not for its recipe.")
    return "\n".join(lines)
