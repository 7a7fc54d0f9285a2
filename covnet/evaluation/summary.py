"""Results in words, for the terminal and the report."""

from collections.abc import Iterator, Sequence
from typing import Any

import pandas as pd

from covnet.evaluation.intervals import Metric

_HEADLINE = ("auc", "accuracy", "sensitivity", "specificity")
_FEW_PATIENTS = 5
LEVELS = ("patient", "scan", "slice")
_OF_GRADES = ("weighted_kappa", "grade_error")
_PROTOCOLS = {
    "patient": "patient (no patient is in two sets)",
    "published": "published (split by slice: a patient's slices may lie in both training and "
    "test, so these results overstate what new patients would get)",
    "external": "external (other data than the model was trained on)",
    "unverified": "unverified (the overlap with the model's training patients is unknown)",
}
_PATIENTS = {
    "given": "given by the data",
    "inferred": "inferred from file order and image likeness",
}


def metric_title(name: str) -> str:
    """Return a metric's name as people write it.

    >>> metric_title("auc"), metric_title("mean_lesion_dice")
    ('AUC', 'mean lesion Dice')
    """
    words = {
        "grade": "mean grade",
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


def metric_text(metric: Metric | None) -> str:
    """Return a metric with its interval.

    >>> metric_text({"value": 0.8, "low": 0.7, "high": 0.9})
    '0.800 (0.700–0.900)'
    """
    if metric is None:
        return ""
    if metric["value"] is None:
        return f"not defined: {metric['reason']}"
    if metric["low"] is None:
        return f"{metric['value']:.3f} ({metric['reason']})"
    to = " to " if metric["low"] < 0 else "–"
    return f"{metric['value']:.3f} ({metric['low']:.3f}{to}{metric['high']:.3f})"


def levels(metrics: dict[str, Any]) -> list[str]:
    """Return the levels to show, the one to lead with first. An inferred group is no patient."""
    shown = [level for level in LEVELS if level in metrics]
    counts = metrics["counts"]
    if metrics["patients"] == "given":
        is_twin = "patient" in shown and counts["scans"] == counts["patients"]
        return [level for level in shown if not (level == "scan" and is_twin)]
    return ["slice"] if counts["scans"] == counts["slices"] else ["scan", "slice"]


def people(metrics: dict[str, Any]) -> str:
    """Return the word for what the splits and intervals keep together."""
    return "patients" if metrics["patients"] == "given" else "inferred groups"


def tested(metrics: dict[str, Any]) -> str:
    """Return what the leading results count, as in "40 test patients"."""
    counts, kind = metrics["counts"], metrics.get("set", "test")
    if metrics["patients"] == "given":
        return f"{counts['patients']:,} {kind} patients"
    unit = "images" if levels(metrics)[0] == "slice" else "scans"
    return f"{counts['scans']:,} {kind} {unit} in {counts['patients']:,} inferred groups"


def headline(metrics: dict[str, Any]) -> list[str]:
    """Return the metrics to show first."""
    if metrics["task"] != "classification":
        return list(metrics["slice"])
    return [*_HEADLINE, *(name for name in _OF_GRADES if name in metrics["slice"])]


def _too_few(metrics: dict[str, Any]) -> Iterator[str]:
    sizes = metrics.get("patients_by_class", {})
    few = [f"{count} of {name}" for name, count in sizes.items() if 0 < count < _FEW_PATIENTS]
    if few or metrics[levels(metrics)[0]]["auc"].get("reason") == "too few patients":
        counts = f": only {' and '.join(few)}" if few else ""
        used = "validated on" if metrics.get("set") == "validation" else "tested"
        yield f"Too few {people(metrics)} were {used} to judge this model{counts}."


def _beaten(metrics: dict[str, Any]) -> Iterator[str]:
    areas = {level: metrics[level]["auc"]["value"] for level in levels(metrics)}
    if None in areas.values():
        return
    level = min(areas, key=areas.__getitem__)
    rivals = [
        f"{check.removeprefix('The label from ')} (AUC {auc['value']:.3f})"
        for check, auc in metrics.get("shortcuts", {}).items()
        if (auc["low"] or 0) > 0.5 and auc["value"] >= areas[level]
    ]
    if rivals:
        yield (
            f"A shortcut beats or equals this model, whose AUC by {level} is {areas[level]:.3f}: "
            f"the audit predicts the label from {', and from '.join(rivals)}."
        )


def caveats(metrics: dict[str, Any]) -> list[str]:
    """Return what a reader must know before any result."""
    found = []
    if metrics["protocol"] == "unverified":
        found.append(
            "The overlap with the model's training patients is unknown. If it was trained on any "
            "of those tested here, the results are optimistically biased."
        )
    if metrics["task"] == "classification":
        found += [*_too_few(metrics), *_beaten(metrics)]
    return found


def conclusion(metrics: dict[str, Any]) -> str:
    """Return the result in a few sentences, after any reason not to rely on it."""
    level = levels(metrics)[0]
    names = [name for name in headline(metrics) if name in metrics[level] and name != "accuracy"]
    found = [f"{metric_title(name)} {metric_text(metrics[level][name])}" for name in names]
    where = {"external": " of other data", "unverified": ""}.get(metrics["protocol"])
    if where is None:
        grouped = any(fold.get("group") for fold in metrics.get("folds", [metrics]))
        where = " from the source that it was trained on"
        if grouped:
            where = " from groups that it had not seen"
    text = f"On {tested(metrics)}{where}, the model had {', '.join(found)}."
    groups = (fold.get(level, {}) for fold in metrics.get("folds", []) if fold.get("group"))
    areas = [area for own in groups if (area := own.get("auc", {}).get("value")) is not None]
    if len(areas) > 1:
        text += f" Within the groups, the AUC ranged from {min(areas):.3f} to {max(areas):.3f}."
    return " ".join([*caveats(metrics), text])


def facts(metrics: dict[str, Any]) -> dict[str, str]:
    """Return what a reader needs to know beside the results."""
    counts = metrics["counts"]
    size = "{slices:,} slices, {scans:,} scans, {patients:,} ".format(**counts) + people(metrics)
    on = "Validated on" if metrics.get("set") == "validation" else "Tested on"
    lines = {"Data": metrics["dataset"], on: size}
    if "folds" in metrics:
        lines[on] += f", pooled over {len(metrics['folds'])} folds"
    if metrics.get("group"):
        lines[on] += f", all of the group {metrics['group']}"
    if metrics.get("left_out"):
        lines["Left out"] = (
            f"{metrics['known_patients']:,} {people(metrics)} ({metrics['left_out']:,} slices) "
            "that the model was trained on"
        )
    if metrics.get("refused"):
        lines["No answer"] = f"{metrics['refused']:,} scans that `predict` also refuses"
    lines["Protocol"] = _PROTOCOLS[metrics["protocol"]]
    lines["Patients"] = _PATIENTS[metrics["patients"]]
    if metrics.get("positive"):
        lines["Positive class"] = metrics["positive"]
    elif "classes" in metrics:
        lines["Classes"] = f"{', '.join(metrics['classes'])} (metrics are means over classes)"
    if counts := metrics.get("features"):
        lines["Features"] = " + ".join(f"{count:,} ({key})" for key, count in counts.items())
    if decision := metrics.get("decision"):
        lines["Scan rule"] = f"{metric_title(decision['pooling'])} of its slices"
        if metrics.get("positive"):
            lines["Scan rule"] += f", positive above {decision['threshold']:.3g}"
    return lines


def warnings(metrics: dict[str, Any]) -> list[str]:
    """Return what a reader must not miss."""
    found = []
    if metrics["protocol"] == "published":
        found.append("This split is by slice. The results do not hold for new patients.")
    if metrics.get("set") == "validation":
        found.append(
            "These are validation results. They are optimistically biased, since the epoch, the "
            "calibration and the thresholds were chosen on the same patients."
        )
    if metrics.get("unscored"):
        found.append(f"limit_test_batches left {metrics['unscored']:,} test slices unscored.")
    if metrics["task"] != "classification":
        return found
    # The level with the tighter bound decides, so that a small test set is not judged twice.
    level = max(levels(metrics), key=lambda level: metrics[level]["auc"]["low"] or 0)
    if (auc := metrics[level]["auc"])["low"] is not None and auc["low"] <= 0.5:
        found.append(
            f"This model is no better than chance, as far as its {metrics.get('set', 'test')} set "
            f"can show: the interval of its AUC by {level}, {metric_text(auc)}, reaches down to "
            "0.5 or below."
        )
    for fold in metrics.get("folds", [metrics]):
        if (reason := fold["slice"]["auc"].get("reason", "")).startswith("no slice"):
            pooled = ", and it adds only the classes that it has to the pooled AUC"
            if len(metrics["classes"]) == 2:
                pooled = ", and no part in the pooled AUC"
            ending = f"has {reason}, so it has no AUC of its own{pooled * ('folds' in metrics)}."
            if fold.get("group"):
                found.append(
                    f"The group {fold['group']} {ending} Where a group has one class only, a model "
                    "can learn the group in place of the disease."
                )
            elif "folds" in metrics:
                found.append(f"Fold {fold['fold']} {ending}")
    return found


def track_record(metrics: dict[str, Any]) -> str:
    """Return a classifier's results in a few sentences, to stand beside its answers."""
    return " ".join([conclusion(metrics), *warnings(metrics)])


def text_table(rows: Sequence[Sequence[str]]) -> str:
    """Lay out rows in columns."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("   ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def summary(metrics: dict[str, Any]) -> str:
    """Return the few lines that end a command."""
    names, shown = headline(metrics), levels(metrics)
    rows = [("", *(f"by {level}" for level in shown))]
    rows += [
        (metric_title(n), *(metric_text(metrics[level].get(n)) for level in shown)) for n in names
    ]
    context = [f"{key + ':':<16}{value}" for key, value in facts(metrics).items()]
    left_out = {f["group"]: f["slice"] for f in metrics.get("folds", []) if f.get("group")}
    tables, parts = [text_table(rows)], dict(metrics.get("by_subgroup", {}))
    for title, groups in ({"left out, by slice": left_out} | parts).items():
        lines = [(name, *(metric_text(own[n]) for n in names[:4])) for name, own in groups.items()]
        tables += (
            ["", text_table([(title, *map(metric_title, names[:4])), *lines])] if lines else []
        )
    first = [f"{caveat}\n" for caveat in caveats(metrics)]
    notes = [f"\n{warning}" for warning in warnings(metrics)]
    legend = f"In brackets: 95 % intervals over {people(metrics)}."
    return "\n".join([*first, *tables, legend, "", *context, *notes])


def comparison_summary(table: pd.DataFrame, margin: float) -> str:
    """Return a comparison's table, with what it takes to read it."""

    def seeded(name: str, seeds: int) -> str:
        return f"{name} ({seeds} seeds)" if seeds > 1 else name

    records = table.to_dict("records")
    rows = [("", f"by {records[0]['level']}", "own", "baseline", "difference", "verdict")]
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
        "\nIn brackets: intervals over patients, which hold for all rows together with 95 %.",
    ]
    if (table[["seeds", "baseline_seeds"]] == 1).any(axis=None):
        lines.append("With one seed, a verdict holds for the trained model and not for its recipe.")
    return "\n".join(lines)
