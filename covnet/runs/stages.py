"""Runs that come before a recipe's own: its U-Net, and its CNN alone."""

import copy
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import pandas as pd

from covnet import ranks
from covnet.config.merging import Config, stack
from covnet.config.recipes import find_config
from covnet.config.settings import Settings
from covnet.config.stored import stored_config
from covnet.data.cohort import Cohort
from covnet.errors import CovnetError
from covnet.storage.run_folder import RunFolder
from covnet.storage.tables import read_csv
from covnet.training.classifier import is_recipe


class Preliminaries:
    """What `model.segmenter` and `model.pretrain` ask to be trained first.

    Attributes:
        stand_ins: Model settings with which the task can be built and checked before those runs.
            Empty if there are none.
        results: Model settings that take their weights, once they have finished.
    """

    def __init__(self, settings: Settings, folder: RunFolder) -> None:
        self.settings, model = settings, settings.model
        self.unet = RunFolder(folder.path / "stage-unet")
        self.cnn = RunFolder(folder.path / "stage-cnn")
        self.stand_ins: dict[str, Any] = {}
        self.results: dict[str, Any] = {}
        needs_unet = model.get("blank_lungs") or any(
            b.under(k).needs_unet for k, b in settings.branches.items()
        )
        if needs_unet and is_recipe(model["segmenter"]):
            self.stand_ins["segmenter"] = None
            self.results["segmenter"] = str(self.unet.path.absolute())
        self.head = head = model.get("pretrain")
        learns = model.get("backbone") is not None and not model["backbone"].frozen
        if head is None and learns and model["head"].kind == "attention":
            self.head = head = replace(model["head"], kind="fc")  # it needs fixed features
        if head is not None:
            if (backbone := model["backbone"]) is None or backbone.frozen or head.kind != "fc":
                raise CovnetError(
                    "model.pretrain needs an fc head and a backbone that is not frozen. To do "
                    "without it, set --model.pretrain=null."
                )
            self.stand_ins["backbone"] = replace(backbone, frozen=True)
            self.results["backbone"] = replace(backbone, frozen=True, weights=str(self.cnn.path))

    def check(self) -> None:
        """Refuse a U-Net's recipe now if it is no such thing, or if its data is missing."""
        if "segmenter" in self.results and not self._has_masks:
            ranks.on_first(Settings([self._unet_config()]).data.listing)
        elif "segmenter" in self.results:
            self._unet_config()

    def runs(self, cohort: Cohort) -> Iterator[tuple[Config, RunFolder, pd.DataFrame | None]]:
        """Yield each run's settings and folder, and the split to follow, if not its own."""
        if "segmenter" in self.results:
            yield self._unet_config(), self.unet, cohort.table if self._has_masks else None
            if self._has_masks:
                _check_split(cohort, self.unet)
        if self.head is not None:
            config = copy.deepcopy(self.settings.config)
            model = config["model"]
            model |= {
                "branches": {},
                "head": asdict(self.head),
                "pretrain": None,
                "fusion": "concat",
            }
            model["segmenter"] = self.results.get("segmenter", model["segmenter"])
            model["backbone"]["keep"] = None
            yield _short(config, self.settings), self.cnn, None
            _check_split(cohort, self.cnn)

    @property
    def _has_masks(self) -> bool:
        return all(item.lungs and item.lesions for item in self.settings.data.found.items)

    def _unet_config(self) -> Config:
        """The U-Net trains on the run's own data if that has masks, and otherwise on its own."""
        own, name = copy.deepcopy(self.settings.config), self.settings.model["segmenter"]
        recipe = stored_config(
            find_config(name), only=("task", "model", "data", "trainer.max_epochs")
        )
        if recipe.get("task") != "segmentation":
            raise CovnetError(f"model.segmenter must be a U-Net's recipe or run, not {name}.")
        shared = {
            key: own[key] for key in ("seed_everything", "trainer", "report", "wandb", "test")
        }
        alone = Settings([recipe]).config
        limits = [config["trainer"]["max_epochs"] or -1 for config in (own, alone)]
        shared["trainer"]["max_epochs"] = min((limit for limit in limits if limit > 0), default=-1)
        if self._has_masks:
            shared["data"] = own["data"] | {k: alone["data"][k] for k in ("batch_size", "views")}
        return _short(stack([recipe, shared, {"recipe": Path(name).stem}]), self.settings)


def _short(config: Config, settings: Settings) -> Config:
    """Under `fast_dev_run`, take one step and still write the checkpoint that comes next."""
    if not settings.trainer["fast_dev_run"]:
        return config
    trainer = {"fast_dev_run": False, "max_steps": 1, "limit_val_batches": 1}
    return stack([config, {"trainer": trainer, "test": False, "wandb.mode": "disabled"}])


def _check_split(cohort: Cohort, earlier: RunFolder) -> None:
    """A run that had seen the test set would leak it into the next."""
    parts = read_csv(earlier.split).groupby("path")["part"].agg(set)
    if not cohort.table.groupby("path")["part"].agg(set).equals(parts):
        ranks.fail(f"{earlier.path} was split differently: the data has changed. Start a new run.")
