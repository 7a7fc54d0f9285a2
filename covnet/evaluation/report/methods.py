"""The paragraph that a paper can quote."""

from collections.abc import Mapping
from typing import Any

from covnet.data.cohort import Cohort
from covnet.evaluation.flow import accounting, total_of
from covnet.evaluation.report.appendix import Appendix
from covnet.evaluation.summary import (
    caveats,
    gain,
    is_by_group,
    levels,
    metric_text,
    people,
    tested,
)
from covnet.inference.adaptations import Adaptation
from covnet.inference.predictor import Predictor
from covnet.models.branch import Branch

POOLINGS = {
    "mean": "the mean of its slices' probabilities",
    "top_quarter": "the mean of the highest quarter of its slices' probabilities",
    "max": "the highest of its slices' probabilities",
    "attention": "the mean of its slices' logits, weighted by their attention",
}
"""How a scan's slices are combined, in words."""
_MAX_NAMED = 20
_REGIONS = {
    "slice": "",
    "lungs": " of the lungs",
    "lung_box": " of the slice cropped to the lungs",
    "lesions": " of the lesions",
    "outside_lungs": " of the slice with its lungs blanked",
}


def _of_branch(branch: Branch) -> str:
    state = "" if not branch.has_weights else "trained " if branch.learns else "frozen "
    spec = branch.spec
    if spec.columns:
        many = len(spec.columns) > _MAX_NAMED
        names = f"{len(spec.columns):,} columns" if many else f"columns {', '.join(spec.columns)}"
        return f"the {names} (a missing value became the training set's median or mode)"
    text = f"{branch.kept:,} {state}{branch.name} features{_REGIONS[spec.region]}"
    stages = f"the network's stages {', '.join(map(str, spec.stages))}"
    if spec.pooling == "stages":
        over = "the slice and the lungs" if spec.lung_pooling else "the slice"
        text += f" (the mean and maximum over {over}, at {stages})"
    if spec.pooling == "lungs":
        text += f" (the mean and standard deviation inside the lungs, at {stages})"
    if spec.pooling == "lesions":
        mean = f"the mean at {stages}, " * branch.has_weights
        text += f" ({mean}weighted by a U-Net's lesion map)"
    return text


def slices_used(model: Predictor) -> str:
    """Say which slices of a volume count."""
    if model.intake.open_lungs == "all":
        return "all slices"
    rule = "with at least half of the scan's largest lung area"
    if model.intake.open_lungs == "hog_svm":
        rule = "that a HOG + SVM took for open lungs"
    spacing = f", one in every {model.intake.slice_step:g} mm where slices are thinner"
    return f"the slices {rule}{spacing * bool(model.intake.slice_step)}"


def describe(model: Predictor, cohort: Cohort | None = None) -> str:
    """Return a few sentences about a model, with only those steps that a cohort went through."""
    network, (low, high) = model.network, model.intake.hu_window
    canvas, branches = network.spec.canvas, list(map(_of_branch, network.branches.values()))
    features = " and ".join(filter(None, (", ".join(branches[:-1]), branches[-1])))
    head = getattr(network.head, "title", f"our own head {network.spec.head.kind}")
    fused = "" if network.spec.fusion == "concat" else f", joined by {network.spec.fusion} fusion"
    fitted = "stretched" if canvas.fit == "stretch" else "padded"
    kinds = {"image", "volume"} if cohort is None else {item.source.kind for item in cohort.items}
    window = f"Any Hounsfield units were windowed from {low} to {high}."
    if cohort is not None:
        window = "The files held grey levels, which were used as they were."
        if cohort.has_hounsfield_units:
            window = f"Hounsfield units were windowed from {low} to {high}"
            window += "; images kept their grey levels." if "image" in kinds else "."
    sentences = [
        window,
        f"Of a volume, the model used {slices_used(model)}." * (kinds != {"image"}),
        f"Slices were {fitted} to {canvas.size} × {canvas.size} pixels, and classified by "
        f"{head} over {features}{fused}.",
    ]
    if len(network.clinical) == len(network.branches):  # no pixel reaches the head
        sentences[::2] = "", f"Cases were classified by {head} over {features}{fused}."
    return " ".join(filter(None, sentences))


def describe_adaptation(adaptation: Adaptation) -> str:
    """Return a few sentences about one adaptation, and about the model that it started from."""
    earlier, counts = adaptation.earlier, adaptation.patients.items()
    seen = f"{earlier['patients']:,} patients" if earlier["patients"] else "patients"
    origin = f"{seen}, last of {earlier['dataset']}" if earlier["dataset"] else "unknown patients"
    local = ", ".join(f"{name}: {count:,}" for name, count in counts)
    flags = "; ".join(earlier["flags"]).lower()
    sentences = [
        f"The model had then learnt from {origin}, and its weights had the hash "
        f"{earlier['weights']}.",
        f"The audit of that data had flagged: {flags}." * bool(flags),
        f"It was adapted on further patients ({local}) of {adaptation.dataset}.",
        "A logistic regression on its logits and features corrected the logits, with an L2 "
        "penalty towards the model as it was." * (adaptation.change == "correction"),
        "Only its threshold changed." * (adaptation.change == "threshold"),
        "They gave no reason to change its answers." * (adaptation.change == "none"),
        *(f"The threshold was set for a {n} of {v:g}." for n, v in adaptation.target.items()),
        "Its probabilities were recalibrated in folds of these patients, to risks at their "
        "prevalence.",
    ]
    return " ".join(filter(None, sentences)).replace("your own", "our own")


def _design(metrics: dict[str, Any]) -> str:
    if "gain" in metrics:
        return (
            f"The local patients were split into {len(metrics['folds'])} folds. Each fold was "
            "scored after the whole adaptation, with all its choices, was repeated on the others. "
            "The primary metric for the gain was the balanced accuracy, with Tango's score "
            "interval for each class."
        )
    if metrics["protocol"] == "unverified" and "folds" not in metrics and not is_by_group(metrics):
        return ""
    if metrics["protocol"] == "external":
        return "The model was tested on other data than it was trained on."
    if is_by_group(metrics):
        return "Each group that was tested had no part in training, validation or calibration."
    folds = f" into {len(metrics['folds'])} folds" if "folds" in metrics else ""
    folds += ", each tested once" * bool(folds and metrics.get("set") != "validation")
    if metrics["protocol"] != "published":
        return f"The data was split by patient{folds}, so that no patient was in two sets."
    return (
        f"The data was split by slice{folds}, so that a patient's slices could lie in both "
        "training and test; the results overstate what new patients would get."
    )


def _counting(metrics: dict[str, Any]) -> str:
    if metrics["patients"] == "inferred":
        return (
            "Where the data gave no patients, groups were inferred from file order and image "
            "likeness. They served as patients for the splits and intervals only."
        )
    if len(metrics["classes"]) == 2:
        return (
            "The true label of a scan or patient was positive if that of any slice was. A patient "
            "got the answer of their most positive scan."
        )
    label = "highest" if metrics.get("ordered") else "most frequent"
    return (
        f"A scan had the {label} label of its slices. A patient with several scans had their "
        f"{label} label and their mean probabilities."
    )


def _pooling(metrics: dict[str, Any]) -> str:
    if metrics["counts"]["scans"] == metrics["counts"]["slices"]:
        return ""
    rules = dict.fromkeys(fold["decision"]["pooling"] for fold in metrics.get("folds", [metrics]))
    varies = ", depending on the fold" * (len(rules) > 1)
    return f"A scan's answer came from {' or '.join(POOLINGS[rule] for rule in rules)}{varies}."


def _statistics(metrics: dict[str, Any]) -> list[str]:
    folds = metrics.get("folds", [metrics])
    is_shifted = any(fold["decision"].get("scan_factors") for fold in folds)
    calibration = "Probabilities were adjusted to the prevalence of the training set." * is_shifted
    if any("slice_slope" in fold["decision"] for fold in folds):
        calibration = "Probabilities were recalibrated on the validation set by a logistic model."
    return [
        calibration * ("adaptations" not in metrics),
        f"Brackets are 95 % intervals over {people(metrics)}, without the spread between training "
        "seeds. Predictive values have Wilson intervals, other proportions have Clopper-Pearson "
        "intervals, and means over classes have MOVER intervals. On each side, the AUC has the "
        "wider of DeLong's limit on the logit scale and Newcombe's score limit. Scores such as the "
        "Brier score have Korn and Graubard's interval. The calibration slope and intercept have "
        "Wald intervals with Mancl and DeRouen's sandwich variance.",
        "Several rows of a patient were allowed for by Korn and Graubard's effective sample size "
        "and by Obuchowski's variance of the AUC."
        * (metrics["counts"]["slices"] > metrics["counts"]["patients"]),
        "Except in subgroups, the AUC ranks only cases of the same fold. Variances have Nadeau and "
        "Bengio's correction for the dependence between folds, unless the AUC was above chance "
        "even with it." * (len(folds) > 1 and "gain" not in metrics),
    ]


def _opening(metrics: dict[str, Any]) -> str:
    versions = metrics.get("versions", {})
    software = ", ".join(f"{name} {number}" for name, number in versions.items()) or "covnet"
    dataset, classes = metrics["dataset"].replace("your own", "our own"), metrics["classes"]
    return f"We classified chest CT slices ({dataset}) as {' or '.join(classes)} with {software}."


def _sets(metrics: dict[str, Any]) -> list[str]:
    training, validation = (total_of(metrics, kind) for kind in ("train", "val"))
    networks = metrics.get("networks", 1)
    sizes = (
        f"Training used {training['slices']:,} slices of {sum(training['patients'].values()):,} "
        f"{people(metrics)}, and validation {validation['slices']:,} of "
        f"{sum(validation['patients'].values()):,}."
    )
    return [
        _design(metrics),
        sizes * bool(training["slices"] and validation["slices"]),
        f"The model was the mean of the {networks} models of a cross-validation." * (networks > 1),
        "Weights and feature scaling were fitted on the training set; any stopping epoch, "
        "calibration and thresholds were chosen on the validation set."
        * ("adaptations" not in metrics),
    ]


def methods(metrics: dict[str, Any], appendix: Appendix) -> str:
    """Return the paragraph for a classifier's results."""
    results = metrics[levels(metrics)[0]]
    sentences = [
        _opening(metrics),
        appendix.model,
        appendix.training,
        *(describe_adaptation(Adaptation(**record)) for record in metrics.get("adaptations", ())),
        *_sets(metrics),
        _pooling(metrics),
        _counting(metrics),
        *caveats(metrics),
        f"On {tested(metrics)}, the AUC was {metric_text(results['auc'])} and the accuracy "
        f"{metric_text(results['accuracy'])}.",
        *gain(metrics),
        *_statistics(metrics),
    ]
    return " ".join(filter(None, sentences))


def ablation_methods(metrics: dict[str, Any], models: Mapping[str, Appendix], legend: str) -> str:
    """Return the paragraph for an ablation, given the first model's results and the legend."""
    sentences = [
        _opening(metrics),
        *(f"“{name}”: {model.model} {model.training}".strip() for name, model in models.items()),
        *_sets(metrics),
        _counting(metrics),
        *accounting(metrics),
        f"All models were scored on the same {tested(metrics)}.",
        *_statistics(metrics),
        legend,
    ]
    return " ".join(filter(None, sentences))
