"""The models of an ablation, as changes to a recipe."""

import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

from covnet.config.merging import Config, leaves, read_config, write_config
from covnet.errors import CovnetError
from covnet.storage.run_folder import RunFolder

WHOLE = "whole model"
# Other settings of the data would give a variant other folds.
_MAY_DIFFER = ("model", "trainer.max_epochs", "data.canvas", "data.views", "data.batch_size")


@dataclass(frozen=True)
class Plan:
    """What an ablation trains and compares, as its `ablation.yaml` holds it.

    Attributes:
        variants: The changes to the recipe, by name. The first is the baseline.
        seeds: The number of repeats.
        by_branch: Whether the variants are the default ones, which `by_branch` makes.
        metric: The primary metric.
    """

    variants: dict[str, Config]
    seeds: int
    by_branch: bool
    metric: str = "auc"

    @classmethod
    def read(cls, folder: RunFolder) -> Self:
        """Return a folder's plan. Its variants are checked again, as it may be someone else's."""
        stored = read_config(folder.plan)
        try:
            return cls(named(stored.pop("variants")), **stored)
        except (KeyError, TypeError) as error:
            raise CovnetError(f"Cannot read {folder.plan}. Restore the file.") from error

    def write(self, folder: RunFolder) -> None:
        """Write the plan into an ablation's folder."""
        write_config(folder.plan, asdict(self))

    def runs_in(self, folder: RunFolder) -> dict[str, list[RunFolder]]:
        """Return each variant's cross-validation in each repeat."""
        runs = {}
        for place, name in enumerate(self.variants):
            slug = re.sub(r"\W+", "-", name, flags=re.ASCII).strip("-")[:40]
            repeats = (folder.path / f"repeat-{repeat}" for repeat in range(self.seeds))
            runs[name] = [RunFolder(repeat / f"{place}-{slug}") for repeat in repeats]
        return runs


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
    if len(variants) < len(read):
        raise CovnetError("Two variants have the same name. Give each a name of its own.")
    if len(variants) < 2 or not all(isinstance(changes, dict) for changes in variants.values()):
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
