"""Results in words, for the terminal and the report."""

from collections.abc import Iterable, Iterator, Sequence
from operator import itemgetter
from typing import Any

import pandas as pd

from covnet.evaluation.flow import accounting
from covnet.evaluation.intervals import Metric
from covnet.evaluation.metrics import HEADLINE_METRICS, METRICS

_FEW_PATIENTS = 5
LEVELS = ("patient", "scan", "slice")
HISTOGRAM = "grey histogram"
_DIFFERENCE = itemgetter("difference", "low", "high", "p")
TWO_TRAININGS = "Two seeds say little about the spread of training. Five give narrower intervals."
_RATES = ("auc", "sensitivity", "specificity")
_PROTOCOLS = {
    "patient": "patient (no patient is in two sets)",
    "published": "published (split by slice: a patient's slices may lie in both training and "
    "test, so these results overstate what new patients would get)",
    "external": "external (other data than the model was trained on)",
    "unverified": "unverified (the overlap with the model's training patients is unknown)",
}
_CHANGES = {
    "none": "no reason to change any answer",
    "threshold": "reason only for a new threshold",
    "correction": "reason to correct the logits",
}
"""What the local patients of an adaptation gave, by its `change`."""
_GAINS = {"better": "This is a gain.", "worse": "This is a loss.", "equal": "This is no change."}
_PATIENTS = {
    "given": "given by the data",
    "inferred": "inferred from file order and image likeness",
}


def metric_title(name: str) -> str:
    """Return a metric's name as people write it.

    >>> metric_title("auc"), metric_title("mean_lesion_dice")
    ('AUC', 'mean lesion Dice')
    """
    if name in METRICS:
        return METRICS[name].title
    return " ".join({"f1": "F1", "iou": "IoU", "dice": "Dice"}.get(w, w) for w in name.split("_"))


def p_text(p: float) -> str:
    """Return a p-value as papers give it."""
    return f"{p:.3f}" if p >= 1e-3 else "< 0.001"


def difference_cells(difference: float, low: float, high: float, p: float) -> list[str]:
    """Return a difference with any interval, and its p-value. What is missing stays empty.

    >>> difference_cells(0.1, -0.02, 0.22, 0.09)
    ['+0.100 (-0.020 to +0.220)', '0.090']
    """
    if pd.isna(p):
        return ["" if pd.isna(difference) else f"{difference:+z.3f}", ""]
    return [f"{difference:+z.3f} ({low:+z.3f} to {high:+z.3f})", p_text(p)]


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
    if metrics.get("withheld"):
        return f"the {kind} {people(metrics)}"
    if metrics["patients"] == "given":
        return f"{counts['patients']:,} {kind} patients"
    unit = "images" if levels(metrics)[0] == "slice" else "scans"
    return f"{counts['scans']:,} {kind} {unit} in {counts['patients']:,} inferred groups"


def headline(metrics: dict[str, Any]) -> list[str]:
    """Return the metrics to show first."""
    if metrics["task"] != "classification":
        return list(metrics["slice"])
    return [name for name in HEADLINE_METRICS if name in metrics["slice"]]


def _too_few(metrics: dict[str, Any]) -> Iterator[str]:
    sizes = metrics.get("patients_by_class", {})
    few = [f"{count} of {name}" for name, count in sizes.items() if 0 < count < _FEW_PATIENTS]
    auc = metrics[levels(metrics)[0]]["auc"]
    if few or (auc["value"] is not None and auc["low"] is None):
        counts = f": only {' and '.join(few)}" if few else ""
        used = "validated on" if metrics.get("set") == "validation" else "tested"
        yield f"Too few {people(metrics)} were {used} to judge this model{counts}."


def _one_answer(metrics: dict[str, Any]) -> Iterator[str]:
    reached = metrics["adaptations"][-1]["reached"] if "gain" in metrics else {}
    for name in (name for name, share in reached.items() if share == 0):
        yield (
            f"The saved model has a {name} of 0 on the local patients, so it is of no use. Ask for "
            "a lower target."
        )


def _beaten(metrics: dict[str, Any]) -> Iterator[str]:
    areas = {level: metrics[level]["auc"]["value"] for level in levels(metrics)}
    if None in areas.values():
        return
    level = min(areas, key=areas.__getitem__)
    rivals = {
        name: f"{name} (AUC {auc['value']:.3f})"
        for name, auc in metrics.get("shortcuts_on_test_set", {}).items()
        if (auc["low"] or 0) > 0.5 and auc["value"] >= areas[level]
    }
    model = f"this model, whose AUC by {level} is {areas[level]:.3f}"
    # Disease changes the histogram too, so the histogram alone does not prove a shortcut.
    if list(rivals) == [HISTOGRAM]:
        yield (
            f"With the same training and test sets, the {rivals[HISTOGRAM]} alone beats or equals "
            f"{model}. The histogram can show the scanner as well as the disease."
        )
    elif rivals:
        yield (
            f"A shortcut beats or equals {model}: with the same training and test sets, the audit "
            f"predicts the label from {', and from '.join(rivals.values())}."
        )


def caveats(metrics: dict[str, Any]) -> list[str]:
    """Return what a reader must know before any result."""
    sentences = []
    if metrics["protocol"] == "unverified":
        sentences.append(
            "The overlap with the model's training patients is unknown. If it was trained on any "
            "of those tested here, the results are optimistically biased."
        )
    if metrics["task"] == "classification":
        sentences += [*_one_answer(metrics), *_too_few(metrics), *_beaten(metrics)]
    return [*sentences, *accounting(metrics)]


def is_by_group(metrics: dict[str, Any]) -> bool:
    """Say whether each test set was a group, such as a hospital, that the model had not seen."""
    return any(fold.get("group") for fold in metrics.get("folds", [metrics]))


def _worst_group(metrics: dict[str, Any]) -> Iterator[str]:
    """Name the group with the lowest AUC, sensitivity or specificity. Pooling would hide it."""
    level, groups = levels(metrics)[0], metrics.get("by_group", {})
    names = [name for name in _RATES if name in metrics[level]] or headline(metrics)[:1]
    values = {group: [groups[group][level][name]["value"] for name in names] for group in groups}
    lowest = {group: min(row) for group, row in values.items() if None not in row}
    if len(lowest) > 1:
        worst = min(lowest, key=lowest.__getitem__)
        results = (f"{metric_title(n)} {metric_text(groups[worst][level][n])}" for n in names)
        yield f"It did worst on the {_group_word(metrics)} {worst}, with {', '.join(results)}."
    if len(lowest) < len(groups):
        yield "The results of some groups are not shown, as they could reveal a few patients."


def _group_word(metrics: dict[str, Any]) -> str:
    return str(metrics.get("group_column", "group"))


def conclusion(metrics: dict[str, Any]) -> str:
    """Return the result in a few sentences, after any reason not to rely on it."""
    if metrics.get("withheld"):
        text = (
            f"The results on the tested {_group_word(metrics)} are not shown, as they could reveal "
            "a few patients. The run's metrics.json has them."
        )
        return " ".join([*caveats(metrics), text])
    level = levels(metrics)[0]
    names = [name for name in headline(metrics) if name in metrics[level] and name != "accuracy"]
    results = [f"{metric_title(name)} {metric_text(metrics[level][name])}" for name in names]
    where = {"external": " of other data", "unverified": ""}.get(
        metrics["protocol"], " from the source that it was trained on"
    )
    if is_by_group(metrics):
        where = f", with each {_group_word(metrics)} left out of training in turn"
        if "folds" not in metrics:
            where = f" of one {_group_word(metrics)} that was left out of training"
    if "gain" in metrics:
        where = ", each scored after adapting on the other folds"
    means = " Each rate is a mean over the classes." * (len(metrics.get("classes", ())) > 2)
    text = f"On {tested(metrics)}{where}, the model had {', '.join(results)}.{means}"
    return " ".join([*caveats(metrics), text, *_worst_group(metrics), *gain(metrics)])


def gain(metrics: dict[str, Any]) -> Iterator[str]:
    """Say what an adaptation changed, and claim a gain only where its test shows one."""
    if "gain" not in metrics:
        return
    name, before, after, difference = gain_table(metrics)[1][:4]
    verdict = metrics["gain"][0]["verdict"]
    yield f"Adapting took the {name} from {before} to {after}, a difference of {difference}."
    yield _GAINS.get(verdict, f"These {people(metrics)} do not show that it is a gain or a loss.")
    last = metrics["adaptations"][-1]
    yield f"For the saved model, all of them together gave {_CHANGES[last['change']]}."
    for name, share in last["target"].items():
        yield (
            f"Its threshold is for a {name} of {share:g}. Few patients decide it, so it can be far "
            "from those of the folds above. On the scores that set it, it has a sensitivity of "
            "{sensitivity:.3f} and a specificity of {specificity:.3f}.".format(**last["reached"])
        )


def gain_table(metrics: dict[str, Any]) -> list[list[str]]:
    """Return an adaptation's results before and after as rows of text; none for other results."""
    rows = [[f"by {levels(metrics)[0]}", "before", "after", "difference", "p"]]
    for row in metrics.get("gain", []):
        values = ["not defined", ""]
        if row["difference"] is not None:
            values = [f"{row[key]:.3f}" for key in ("baseline_value", "value")]
        rows.append([metric_title(row["metric"]), *values, *difference_cells(*_DIFFERENCE(row))])
    return rows if rows[1:] else []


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
    if metrics.get("withheld"):
        del lines[on]
    lines["Protocol"] = _PROTOCOLS[metrics["protocol"]]
    lines["Patients"] = _PATIENTS[metrics["patients"]]
    if metrics.get("positive"):
        lines["Positive class"] = metrics["positive"]
    elif "classes" in metrics:
        lines["Classes"] = f"{', '.join(metrics['classes'])} (metrics are means over classes)"
    if counts := metrics.get("features"):
        lines["Features"] = " + ".join(f"{count:,} ({key})" for key, count in counts.items())
    if decision := metrics.get("decision"):
        lines["Scan rule"] = f"{decision['pooling'].replace('_', ' ')} of its slices"
        if metrics.get("positive"):
            lines["Scan rule"] += f", positive above {decision['threshold']:.3g}"
    return lines


def warnings(metrics: dict[str, Any]) -> list[str]:
    """Return what a reader must not miss."""
    sentences = []
    if metrics["protocol"] == "published":
        sentences.append("This split is by slice. The results do not hold for new patients.")
    if metrics.get("set") == "validation":
        sentences.append(
            "These are validation results. They are optimistically biased, since the epoch, the "
            "calibration and the thresholds were chosen on the same patients."
        )
    before = {row["metric"]: row["baseline_value"] for row in metrics.get("gain", [])}
    if before.get("auc") is not None and before["auc"] < 0.5:
        sentences.append(
            "Before adapting, the AUC was below 0.5. Check that no labels are swapped, since the "
            "adapted model would have learnt them."
        )
    if metrics.get("unscored"):
        sentences.append(f"limit_test_batches left {metrics['unscored']:,} test slices unscored.")
    if metrics["task"] != "classification":
        return sentences
    # The level with the tighter bound decides, so that a small test set is not judged twice.
    level = max(levels(metrics), key=lambda level: metrics[level]["auc"]["low"] or 0)
    if (auc := metrics[level]["auc"])["low"] is not None and auc["low"] <= 0.5:
        sentences.append(
            f"This model is no better than chance, as far as its {metrics.get('set', 'test')} set "
            f"can show: the interval of its AUC by {level}, {metric_text(auc)}, reaches down to "
            "0.5 or below."
        )
    return [*sentences, *_lacking_a_class(metrics)]


def _lacking_a_class(metrics: dict[str, Any]) -> Iterator[str]:
    ending = "so it has no AUC of its own"
    if "folds" in metrics and len(metrics["classes"]) == 2:
        ending += ", and no part in the pooled AUC"
    elif "folds" in metrics:
        ending += ", and it adds only the classes that it has to the pooled AUC"
    danger = (
        "Where a group has one class only, a model can learn the group in place of the disease."
    )
    if metrics.get("has_group_of_one_class"):
        yield f"A group lacks a class, {ending}. {danger}"
    for fold in [metrics] if "gain" in metrics else metrics.get("folds", [metrics]):
        if fold.get("counts", {}).get("slices") and (auc := fold["slice"]["auc"])["value"] is None:
            if fold.get("group"):
                yield f"The group {fold['group']} has {auc['reason']}, {ending}. {danger}"
            elif "folds" in metrics:
                yield f"Fold {fold['fold']} has {auc['reason']}, {ending}."


def track_record(metrics: dict[str, Any]) -> str:
    """Return a classifier's results in a few sentences, to stand beside its answers."""
    return " ".join([conclusion(metrics), *warnings(metrics)])


def text_table(rows: Sequence[Sequence[str]]) -> str:
    """Lay out rows in columns."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("   ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _once_each(results: Iterable[Metric]) -> list[str]:
    """Return the cells of a row, in which a reason for a missing value stands only once."""
    texts = list(map(metric_text, results))
    is_repeated = (t.startswith("not defined") and t in texts[:at] for at, t in enumerate(texts))
    return ["" if repeated else text for text, repeated in zip(texts, is_repeated, strict=True)]


def summary(metrics: dict[str, Any]) -> str:
    """Return the few lines that end a command."""
    if metrics["task"] == "ablation":
        return str(metrics["summary"])
    names, shown = headline(metrics), levels(metrics)
    rows = [("", *(f"by {level}" for level in shown))]
    rows += [
        (metric_title(n), *(metric_text(metrics[level].get(n)) for level in shown)) for n in names
    ]
    context = [f"{key + ':':<16}{value}" for key, value in facts(metrics).items()]
    left_out = {f["group"]: f[shown[0]] for f in metrics.get("folds", []) if f.get("group")}
    tables, parts = [text_table(rows)], dict(metrics.get("by_subgroup", {}))
    for title, groups in ({f"left out, by {shown[0]}": left_out} | parts).items():
        lines = [(name, *_once_each(row[n] for n in names[:4])) for name, row in groups.items()]
        tables += (
            ["", text_table([(title, *map(metric_title, names[:4])), *lines])] if lines else []
        )
    if gains := gain_table(metrics):
        tables += ["", text_table(gains), "", *gain(metrics), ""]
    first = [f"{caveat}\n" for caveat in caveats(metrics)]
    notes = [f"\n{warning}" for warning in warnings(metrics)]
    legend = f"In brackets: 95 % intervals over {people(metrics)}."
    return "\n".join([*first, *tables, legend, "", *context, *notes])


def comparison_methods(
    primary: str, repeats: int, *, has_folds: bool, only_folds_vary: bool
) -> str:
    """Say how the models of an ablation were compared."""
    over_trainings = ""
    if repeats > 1 and not only_folds_vary:
        over_trainings = (
            f"The variance over the {repeats} repeats was added by Cochran and Cox's method. "
        )
    elif has_folds:
        over_trainings = (
            "If Cochran's Q over the folds exceeded its degrees of freedom, an interval was "
            "widened to the t interval over the folds. "
        )
    return (
        f"The primary metric is the {metric_title(primary)}, and only it has verdicts. Differences "
        "in AUC have DeLong's paired test, with its interval widened to the MOVER interval but not "
        f"across 0. The other differences have Tango's score interval. {over_trainings}The "
        "p-values of each metric have Holm's correction for the number of models, and the "
        "intervals have none."
    )


def comparison_summary(table: pd.DataFrame, margin: float) -> str:
    """Return a comparison's table, with what it takes to read it."""

    def seeded(name: str, seeds: int) -> str:
        return f"{name} ({seeds} seeds)" if seeds > 1 else name

    records = table.to_dict("records")
    rows: list[tuple[str, ...]] = [
        ("", f"by {records[0]['level']}", "model", "baseline", "difference", "p", "verdict")
    ]
    for row in records:
        values = (row["value"], row["baseline_value"])
        rows.append(
            (
                seeded(row["model"], row["seeds"]),
                metric_title(row["metric"]),
                *("" if pd.isna(value) else f"{value:.3f}" for value in values),
                *difference_cells(*_DIFFERENCE(row)),
                row["verdict"] + f" within {margin:g}" * (row["verdict"] == "equal"),
            )
        )
    lines = [
        f"Baseline: {seeded(records[0]['baseline'], records[0]['baseline_seeds'])}\n",
        text_table(rows),
        "\nIn brackets: 95 % intervals. The p-values of each metric have Holm's correction.",
        f"Only the primary metric, the {metric_title(records[0]['metric'])}, has verdicts.",
    ]
    if (table[["seeds", "baseline_seeds"]] == 1).any(axis=None):
        lines.append("With one seed, a verdict holds for the trained model and not for its recipe.")
    if (table[["seeds", "baseline_seeds"]] == 2).any(axis=None):
        lines.append(TWO_TRAININGS)
    lines += filter(None, [records[0].get("caveat")])
    return "\n".join(lines)
