"""The paragraph that a paper can quote."""

from typing import Any

from covnet.evaluation.report.appendix import Appendix
from covnet.evaluation.summary import metric_text
from covnet.inference.predictor import Predictor
from covnet.models.branch import Branch

_REGIONS = {
    "slice": "",
    "lungs": " of the lungs",
    "lung_box": " of the slice cropped to the lungs",
    "lesions": " of the lesions",
    "outside_lungs": " of the slice with its lungs blanked",
}
_HEADS = {
    "fc": "a fully connected head",
    "logistic": "logistic regression",
    "attention": "a linear classifier over each scan, pooled by learned attention",
    "svm": "an RBF support vector machine",
    "linear_svm": "a linear support vector machine",
    "knn": "nearest neighbours",
    "adaboost": "AdaBoost",
    "bagging": "bagged trees",
    "rusboost": "RUSBoost",
}


def _of_branch(branch: Branch) -> str:
    state = "" if not branch.has_weights else "trained " if branch.learns else "frozen "
    spec = branch.spec
    if spec.columns:
        return f"the columns {', '.join(spec.columns)} (missing values from the training set)"
    text = f"{branch.kept:,} {state}{branch.name} features{_REGIONS[spec.region]}"
    if spec.pooling == "stages":
        over = "the slice and the lungs" if spec.lung_pooling else "the slice"
        text += f" (the mean and maximum over {over}, at stage {', '.join(map(str, spec.stages))})"
    if spec.pooling == "lesions":
        stages = ", ".join(map(str, spec.stages))
        text += f" (the mean at stage {stages}, weighted by a U-Net's lesion map)"
    return text


def slices_used(model: Predictor) -> str:
    """Say which slices of a volume count."""
    if model.open_lungs == "all":
        return "all slices"
    rule = "with at least half of the scan's largest lung area"
    if model.open_lungs == "hog_svm":
        rule = "that a HOG + SVM took for open lungs"
    spacing = f", one in every {model.slice_step:g} mm where slices are thinner"
    return f"the slices {rule}{spacing * bool(model.slice_step)}"


def describe(model: Predictor) -> str:
    """Return a few sentences about a model."""
    network, (low, high) = model.network, model.hu_window
    canvas, branches = network.spec.canvas, list(map(_of_branch, network.branches.values()))
    features = " and ".join(filter(None, (", ".join(branches[:-1]), branches[-1])))
    fitted = "stretched" if canvas.fit == "stretch" else "padded"
    return (
        f"Hounsfield units were windowed from {low} to {high}; images kept their grey levels. "
        f"Of a volume, the model used {slices_used(model)}. "
        f"Slices were {fitted} to {canvas.size} × {canvas.size} pixels, and classified by "
        f"{_HEADS[network.spec.head.kind]} over {features}."
    )


def _design(metrics: dict[str, Any]) -> str:
    if metrics["protocol"] == "external":
        return (
            "The model was tested on other data than it was trained on, without the "
            f"{metrics['known_patients']:,} patients that both had in common."
        )
    if any(fold.get("group") for fold in metrics.get("folds", [metrics])):
        return "Each group that was tested had no part in training, validation or calibration."
    folds = f" into {len(metrics['folds'])} folds, each tested once" if "folds" in metrics else ""
    if metrics["protocol"] == "patient":
        return f"The data was split by patient{folds}, so that no patient was in two sets."
    return (
        f"The data was split by slice{folds}, so that a patient's slices could lie in both "
        "training and test; the results overstate what new patients would get."
    )


def _patient_rule(metrics: dict[str, Any]) -> str:
    if len(metrics["classes"]) == 2:
        return "A patient counted as positive if any scan was, and got the most positive answer."
    label = "highest" if metrics.get("ordered") else "most frequent"
    return f"A patient with several scans had their {label} label and their mean probabilities."


def methods(metrics: dict[str, Any], appendix: Appendix) -> str:
    """Return the paragraph for a classifier's results."""
    counts, found, versions = metrics["counts"], metrics["patient"], metrics.get("versions", {})
    software = ", ".join(f"{name} {number}" for name, number in versions.items()) or "covnet"
    dataset = metrics["dataset"].replace("your own", "our own")
    sentences = [
        f"We classified chest CT slices ({dataset}) as {' or '.join(metrics['classes'])} with "
        f"{software}.",
        appendix.model,
        appendix.training,
        _design(metrics),
    ]
    if metrics["patients"] == "inferred":
        sentences.append("Patients were inferred from file order and image likeness.")
    if parts := appendix.parts:
        sentences.append(
            "Training used {:,} slices of {:,} patients, and validation {:,} of {:,}.".format(
                *parts["train"], *parts["val"]
            )
        )
    sentences += [
        "Weights and feature scaling were fitted on the training set; any stopping epoch, "
        "calibration and thresholds were chosen on the validation set.",
        _patient_rule(metrics),
        f"On {counts['patients']:,} {metrics.get('set', 'test')} patients, "
        f"accuracy was {metric_text(found['accuracy'])} and the AUC {metric_text(found['auc'])}.",
        "Brackets are 95 % Clopper-Pearson intervals at the effective sample size from a jackknife "
        "over patients; they do not include the spread between training seeds.",
    ]
    return " ".join(filter(None, sentences))
