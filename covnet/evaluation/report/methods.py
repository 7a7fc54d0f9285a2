"""The paragraph that a paper can quote."""

from typing import Any

from covnet.evaluation.report.appendix import Appendix
from covnet.evaluation.summary import caveats, levels, metric_text, people, tested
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
        return f"the {names} (missing values from the training set)"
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


def describe(model: Predictor) -> str:
    """Return a few sentences about a model."""
    network, (low, high) = model.network, model.intake.hu_window
    canvas, branches = network.spec.canvas, list(map(_of_branch, network.branches.values()))
    features = " and ".join(filter(None, (", ".join(branches[:-1]), branches[-1])))
    head = getattr(network.head, "title", f"our own head {network.spec.head.kind}")
    fused = "" if network.spec.fusion == "concat" else f", joined by {network.spec.fusion} fusion"
    fitted = "stretched" if canvas.fit == "stretch" else "padded"
    return (
        f"Hounsfield units were windowed from {low} to {high}; images kept their grey levels. "
        f"Of a volume, the model used {slices_used(model)}. "
        f"Slices were {fitted} to {canvas.size} × {canvas.size} pixels, and classified by "
        f"{head} over {features}{fused}."
    )


def _design(metrics: dict[str, Any]) -> str:
    if metrics["protocol"] == "unverified":
        known = metrics["known_patients"]
        return f"{known:,} known training {people(metrics)} were left out." * bool(known)
    if metrics["protocol"] == "external":
        return (
            "The model was tested on other data than it was trained on, without the "
            f"{metrics['known_patients']:,} {people(metrics)} that both had in common."
        )
    if any(fold.get("group") for fold in metrics.get("folds", [metrics])):
        return "Each group that was tested had no part in training, validation or calibration."
    folds = f" into {len(metrics['folds'])} folds" if "folds" in metrics else ""
    folds += ", each tested once" * bool(folds and metrics.get("set") != "validation")
    if metrics["protocol"] == "patient":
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
    shifted = any(fold["decision"].get("scan_factors") for fold in folds)
    return [
        "Probabilities were adjusted to the prevalence of the training set." * shifted,
        f"Brackets are 95 % intervals over {people(metrics)}, by a Clopper-Pearson construction "
        "for clustered data; they do not include the spread between training seeds.",
        "The AUC ranks only cases of the same fold, and the intervals allow for the dependence "
        "between folds." * (len(folds) > 1),
    ]


def methods(metrics: dict[str, Any], appendix: Appendix) -> str:
    """Return the paragraph for a classifier's results."""
    found, versions = metrics[levels(metrics)[0]], metrics.get("versions", {})
    software = ", ".join(f"{name} {number}" for name, number in versions.items()) or "covnet"
    dataset = metrics["dataset"].replace("your own", "our own")
    sentences = [
        f"We classified chest CT slices ({dataset}) as {' or '.join(metrics['classes'])} with "
        f"{software}.",
        appendix.model,
        appendix.training,
        _design(metrics),
    ]
    if parts := appendix.parts:
        sentences.append(
            "Training used {:,} slices of {:,} {}, and validation {:,} of {:,}.".format(
                *parts["train"], people(metrics), *parts["val"]
            )
        )
    sentences += [
        "Weights and feature scaling were fitted on the training set; any stopping epoch, "
        "calibration and thresholds were chosen on the validation set.",
        _pooling(metrics),
        _counting(metrics),
        *caveats(metrics),
        f"On {tested(metrics)}, accuracy was {metric_text(found['accuracy'])} and the AUC "
        f"{metric_text(found['auc'])}.",
        *_statistics(metrics),
    ]
    return " ".join(filter(None, sentences))
