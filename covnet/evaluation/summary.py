"""`metrics.json` in words, for the terminal and the report."""

from typing import Any

from covnet.evaluation.intervals import Figure

_HEADLINE = ("accuracy", "auc", "sensitivity", "specificity")
_PROTOCOLS = {
    "patient": "patient (no patient is in two parts)",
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
    words = {"auc": "AUC", "ppv": "PPV", "npv": "NPV", "f1": "F1", "iou": "IoU", "dice": "Dice"}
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
    return f"{figure['value']:.3f} ({figure['low']:.3f}–{figure['high']:.3f})"


def facts(metrics: dict[str, Any]) -> dict[str, str]:
    """Return what a reader needs to know beside the figures."""
    counts = metrics["counts"]
    size = (
        f"{counts['slices']:,} slices, {counts['scans']:,} scans, {counts['patients']:,} patients"
    )
    lines = {"Data": metrics["dataset"], "Tested on": size}
    if "folds" in metrics:
        lines["Tested on"] += f", pooled over {len(metrics['folds'])} folds"
    if metrics.get("left_out"):
        lines["Left out"] = f"{metrics['left_out']:,} slices that the model was trained on"
    if metrics.get("known_patients"):
        lines["Not new"] = f"{metrics['known_patients']:,} of the patients had those slices too"
    lines["Protocol"] = _PROTOCOLS[metrics["protocol"]]
    lines["Patients"] = _PATIENTS[metrics["patients"]]
    if metrics.get("positive"):
        lines["Positive class"] = metrics["positive"]
    elif "classes" in metrics:
        lines["Classes"] = f"{', '.join(metrics['classes'])} (figures are means over classes)"
    if decision := metrics.get("decision"):
        lines["Scan rule"] = f"{metric_title(decision['pooling'])} of its slices"
        if metrics.get("positive"):
            lines["Scan rule"] += f", positive above {decision['threshold']:g}"
    return lines


def summary(metrics: dict[str, Any]) -> str:
    """Return the few lines that end a command."""
    names = _HEADLINE if metrics["task"] == "classification" else list(metrics["slice"])
    rows = [("", "by slice", "by scan")] + [
        (metric_title(n), figure_text(metrics["slice"][n]), figure_text(metrics["scan"].get(n)))
        for n in names
    ]
    first, second = (max(len(row[column]) for row in rows) + 3 for column in (0, 1))
    table = [f"{name:<{first}}{left:<{second}}{right}".rstrip() for name, left, right in rows]
    context = [f"{key + ':':<16}{value}" for key, value in facts(metrics).items()]
    return "\n".join([*table, "In brackets: 95 % intervals over patients.", "", *context])
