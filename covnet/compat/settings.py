"""The `config.yaml` of runs of earlier formats."""

from typing import Any

Stored = dict[str, Any]

_OF_TRAINING = ("balance", "specificity", "optimizer", "loss", "augmentation", "augment", "compile")


def upgraded_settings(config: Stored) -> Stored:
    """Return a run's settings, with the values that it had for settings that came later."""
    return config | {"data": {"slice_step": 0.0, "rename": None} | (config.get("data") or {})}


def training_settings(config: Stored) -> Stored:
    """Return what a checkpoint says of its training since format 4, from its run's settings."""
    model = config["model"]
    parts = {"backbone": model.get("backbone"), "encoder": model.get("unet")}
    parts |= model.get("branches") or {}
    return {
        "hyper_parameters": {key: model[key] for key in _OF_TRAINING if key in model},
        "pretrained_parts": [
            key for key, part in parts.items() if part and (part["pretrained"] or part["weights"])
        ],
    }


def weights_named(config: Stored) -> list[str]:
    """Return the files and runs that a run's model started from. Format 4 records them."""
    model = config["model"]
    parts = [model.get("backbone"), model.get("unet"), *(model.get("branches") or {}).values()]
    names = [part.get("weights") for part in parts if part]
    segmenter = model.get("segmenter") or "builtin"
    if segmenter != "builtin" and not segmenter.endswith((".yaml", ".yml")):
        names.append(segmenter)
    return [name for name in names if name]
