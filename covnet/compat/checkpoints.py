"""The checkpoints of earlier formats. Each function raises the format by one, in place."""

from typing import Any

Stored = dict[str, Any]

_FITTED_HEADS = (
    *("logistic", "attention", "svm", "linear_svm", "knn"),
    *("adaboost", "bagging", "rusboost"),
)


def upgrade(header: Stored, checkpoint: Stored, prefix: str) -> None:
    """Bring a checkpoint to today's format, such that its model answers as it always did.

    Args:
        header: The checkpoint's description of its model.
        checkpoint: The whole checkpoint.
        prefix: What the names of that model's tensors start with.
    """
    for number, fold in enumerate(header.get("folds", ())):
        upgrade(fold, checkpoint, f"{prefix}{number}.")
    steps = (_from_format_1, _from_format_2, _from_format_3)
    for step in steps[header["format"] - 1 :]:
        step(header, checkpoint, prefix)
        header["format"] += 1


def _from_format_1(header: Stored, checkpoint: Stored, prefix: str) -> None:
    for branch in header.get("branches", {}).values():
        is_resized = branch["size"] not in (None, header["canvas"]["size"])
        has_other_view = header["window"] or branch["region"] != "slice" or is_resized
        if branch.get("lung_pooling") and has_other_view:
            branch["lung_pooling"] = "as_seen"
    header.update(
        unet_scout=None,
        shared={},
        familiar=None,
        ordered=False,
        encodings={},
        hu_window=(-1250, 250),
    )


def _from_format_2(header: Stored, checkpoint: Stored, prefix: str) -> None:
    defaults = {"fusion": "concat", "own_parts": None, "slice_step": 0.0, "usual_field": False}
    header.update(defaults | header)


def _from_format_3(header: Stored, checkpoint: Stored, prefix: str) -> None:
    _from_format_2(header, checkpoint, prefix)  # These keys were optional in format 3.
    header.update(probes={}, segmenter_version=1)
    kind, tensors = header.get("head", {}).get("kind"), checkpoint["state_dict"]
    head = f"{prefix}network.head."
    if kind not in _FITTED_HEADS or f"{head}sharpness" not in tensors:
        return
    tensors[f"{head}inverse_temperature"] = tensors.pop(f"{head}sharpness")
    if kind == "logistic":
        tensors[f"{head}branch_factors"] = tensors[f"{head}penalty"].new_empty(0)
    # A fitted head went through one epoch, in which an optimiser stepped a dummy parameter.
    tensors.pop("placeholder", None)
    checkpoint.update(is_fitted_once=True, optimizer_states=[], lr_schedulers=[])
