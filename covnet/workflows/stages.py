"""Stages that come before a recipe's own fit: its U-Net, and its CNN alone."""

from collections.abc import Iterator
from pathlib import Path

import pandas as pd

from covnet import ranks
from covnet.errors import CovnetError
from covnet.models.branch import Extractors
from covnet.storage.tables import read_csv
from covnet.training.classifier import Classifier
from covnet.training.run_folder import RunFolder
from covnet.training.segmenter import Segmenter
from covnet.training.trained import Masker, Predictor, read_model
from covnet.workflows.configs import Config, read_config, stack
from covnet.workflows.recipes import find_config
from covnet.workflows.settings import Settings


def unet_stage(settings: Settings) -> Config | None:
    """Return the settings of the U-Net that `model.segmenter` names a recipe for, if one is needed.

    It trains on the run's own data and split if that has masks, and otherwise on its recipe's.
    """
    task, own = settings.model, settings.stored()
    if not isinstance(task, Classifier) or not task.trains_unet:
        return None
    recipe = read_config(find_config(str(task.segmenter)))
    if recipe.get("task") != "segmentation":
        raise CovnetError(f"model.segmenter must be a U-Net's recipe or run, not {task.segmenter}.")
    shared = {key: own[key] for key in ("seed_everything", "trainer", "report", "wandb", "test")}
    alone = Settings([recipe, {"seed_everything": own["seed_everything"]}]).stored()
    limits = [config["trainer"]["max_epochs"] or -1 for config in (own, alone)]
    shared["trainer"]["max_epochs"] = min((limit for limit in limits if limit > 0), default=-1)
    if _has_masks(settings):
        shared["data"] = own["data"] | {k: alone["data"][k] for k in ("batch_size", "views")}
    return stack([recipe, shared, {"recipe": Path(str(task.segmenter)).stem}])


def _has_masks(settings: Settings) -> bool:
    return all(item.lungs and item.lesions for item in settings.datamodule.items)


def plan_unet_stage(settings: Settings) -> None:
    """Tell the task the layout of the U-Net that it will get, so that it can be built at once."""
    if (config := unet_stage(settings)) is not None:
        stage = Settings([config])
        assert isinstance(stage.model, Segmenter)
        assert isinstance(settings.model, Classifier)
        stage.datamodule.find()  # its data may be missing, which should show now
        settings.model.planned_unet = (stage.model.spec, stage.datamodule.canvas)


def stages(
    settings: Settings, run: RunFolder, extractors: Extractors
) -> Iterator[tuple[RunFolder, Config, pd.DataFrame | None]]:
    """Yield each stage's folder and settings, and the split to follow if it would draw another.

    Once the caller has run a stage, its weights are copied into the run's model.
    """
    task = settings.model
    if not isinstance(task, Classifier):
        return
    network, segmenter = task.model.network, task.segmenter
    if (config := unet_stage(settings)) is not None:
        folder = RunFolder(run.path / "stage-unet")
        yield folder, config, settings.datamodule.manifest if _has_masks(settings) else None
        if _has_masks(settings):
            _check_split(settings, folder)
        masker, segmenter = read_model(folder.best), str(folder.path.absolute())
        assert isinstance(masker, Masker)
        assert network.unet is not None
        network.unet.load_state_dict(masker.unet.state_dict())
    if task.pretrain is not None:
        config, folder = settings.stored(), RunFolder(run.path / "stage-cnn")
        model = config["model"]
        model |= {
            "branches": {},
            "head": model["pretrain"],
            "pretrain": None,
            "segmenter": segmenter,
        }
        model["backbone"]["keep"] = None
        yield folder, config, None
        _check_split(settings, folder)
        alone = read_model(folder.best, extractors)
        assert isinstance(alone, Predictor)
        weights = alone.network.branches["backbone"].extractor.state_dict()
        network.branches["backbone"].extractor.load_state_dict(weights)


def _check_split(settings: Settings, stage: RunFolder) -> None:
    """A stage that had seen the test part would leak it into the run."""
    parts = read_csv(stage.split).groupby("path")["part"].agg(set)
    own = settings.datamodule.manifest.groupby("path")["part"].agg(set)
    if not own.equals(parts):
        ranks.fail(f"{stage.path} was split differently: the data has changed. Start a new run.")
