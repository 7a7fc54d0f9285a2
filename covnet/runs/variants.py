"""The models of an ablation, as changes to a recipe."""

from collections.abc import Mapping
from pathlib import Path

from covnet.config.merging import Config, leaves, read_config
from covnet.errors import CovnetError

WHOLE = "whole model"
# Other settings of the data would give a variant other folds.
_MAY_DIFFER = ("model", "trainer.max_epochs", "data.canvas", "data.views", "data.batch_size")


def by_branch(config: Config) -> dict[str, Config]:
    """Return the whole model, each branch alone, and each left out.

    >>> list(by_branch({"model": {"backbone": {}, "branches": {"hu": {}}}}))
    ['whole model', 'backbone alone', 'hu alone']
    """
    model = config["model"]
    places = {"backbone": "model.backbone"} if model.get("backbone") is not None else {}
    places |= {key: f"model.branches.{key}" for key in model.get("branches") or {}}
    if len(places) < 2:
        raise CovnetError(
            "This model has no two branches to compare. Add one, as with "
            "--model.branches.texture={}, or name your own variants with --variants."
        )

    def without(*keys: str) -> Config:
        dropped: Config = {places[key]: None for key in keys}
        return dropped | ({"model.pretrain": None} if "backbone" in keys else {})

    variants: dict[str, Config] = {WHOLE: {}}
    for key, place in places.items():
        others = (other for other in places if other != key)
        variants[f"{key} alone"] = without(*others) | {f"{place}.weight": 1.0}
    return variants | {f"without {key}": without(key) for key in places if len(places) > 2}


def named(given: str | Path | Mapping[str, Config | None]) -> dict[str, Config]:
    """Return a user's variants, from a mapping or a YAML file of names and their settings."""
    read = given if isinstance(given, Mapping) else read_config(Path(given).expanduser())
    variants = {str(name): changes or {} for name, changes in read.items()}
    if len(variants) < 2 or not all(isinstance(own, dict) for own in variants.values()):
        raise CovnetError(
            "The variants are two or more names, each with its settings, as in "
            "`with texture: {model.branches.texture: {}}`. The first is the baseline."
        )
    for name, changes in variants.items():
        if fixed := [key for key, _ in leaves(changes) if not key.startswith(_MAY_DIFFER)]:
            raise CovnetError(
                f"The variant {name!r} sets {fixed[0]}. All variants share their data, folds and "
                f"seeds, so one can change only: {', '.join(_MAY_DIFFER)}."
            )
    return variants
