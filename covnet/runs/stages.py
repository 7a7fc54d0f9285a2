"""The stages of a run: any U-Net, any CNN alone, and then the recipe's own model."""

import copy
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Self

import torch

from covnet.columns import find_column, matching_columns, number
from covnet.config.merging import Config, stack
from covnet.config.recipes import find_config
from covnet.config.settings import Settings
from covnet.config.stored import stored_config
from covnet.data.batches import derived_seed
from covnet.data.items import Item
from covnet.errors import CovnetError
from covnet.inference.checkpoints import read_model
from covnet.inference.predictor import Model, Predictor
from covnet.models import BranchSpec, HeadSpec
from covnet.models.heads import fitted_head
from covnet.models.specs import FROM_EARLIER_STAGE
from covnet.process import ranks
from covnet.runs.progress import checkpoint_to_continue
from covnet.segmentation import Masker
from covnet.storage.run_folder import RunFolder
from covnet.training import Classifier
from covnet.training.classifier import branch_specs, is_recipe
from covnet.training.segmenter import NEEDS_MASKS
from covnet.training.task import Task

UNET, CNN = "stage-unet", "stage-cnn"


@dataclass(frozen=True)
class Stage:
    """One model that a run trains, in a folder that is a complete run by itself.

    Attributes:
        settings: Its settings.
        folder: Its folder.
        task: Its model, with the settings of its training.
        checkpoint: What the model was restored from, if the stage has been begun before.
        has_own_data: Whether it trains on other data than the run's.
    """

    settings: Settings
    folder: RunFolder
    task: Task
    checkpoint: Path | None
    has_own_data: bool = False

    @classmethod
    def of(cls, settings: Settings, folder: RunFolder, **arguments: Any) -> Self:
        """Restore the model in a folder, or build a new one with some further arguments."""
        checkpoint = ranks.on_first(lambda: checkpoint_to_continue(folder, settings.config))
        if checkpoint is not None:
            arguments["start"] = read_model(checkpoint)
        return cls(settings, folder, make_task(settings, **arguments), checkpoint)

    def take_weights(self, trained: Model) -> None:
        """Put the U-Net or the backbone of an earlier stage in its place in this stage's model."""
        if self.checkpoint is not None or not isinstance(model := self.task.model, Predictor):
            return
        if isinstance(trained, Predictor):
            source, target = (m.network.branches["backbone"].extractor for m in (trained, model))
            target.load_state_dict(source.state_dict())
        elif model.network.unet is not None:
            model.network.unet.load_state_dict(trained.unet.state_dict())


def plan_stages(settings: Settings, folder: RunFolder) -> list[Stage]:
    """Return any earlier stages and then the run's own; only that, if it has a checkpoint.

    Each model is built here, once, so that a bad setting is refused before any training. A later
    stage's model has the layers of the earlier ones, and gets their weights when they are trained.
    """
    head = pretraining_head(settings)
    arguments: dict[str, Any] = {}
    if head is not None:
        backbone = settings.model["backbone"]
        arguments["backbone"] = replace(backbone, frozen=True, weights=FROM_EARLIER_STAGE)
    stages: list[Stage] = []
    has_begun = ranks.on_first(lambda: folder.last.exists() or folder.best.exists())
    if has_begun and (stage := Stage.of(settings, folder, **arguments)).checkpoint is not None:
        return [stage]

    def untrained_masker(of: Settings) -> Masker | None:
        return copy.deepcopy(stages[0].task.model) if stages and _needs_unet(of) else None  # type: ignore[return-value]

    if _needs_unet(settings) and is_recipe(settings.model["segmenter"]):
        stages.append(_unet_stage(settings, RunFolder(folder.path / UNET)))
    if stages:
        arguments["masker"] = untrained_masker(settings)
    if head is not None:
        alone = _cnn_settings(settings, head)
        stages.append(Stage.of(alone, RunFolder(folder.path / CNN), masker=untrained_masker(alone)))
    return [*stages, Stage.of(settings, folder, **arguments)]


def make_task(settings: Settings, **arguments: Any) -> Task:
    """Return the task that some settings describe. Any further arguments take their place."""
    data, items = settings.data, settings.data.found.items
    options = {**settings.model, "intake": data.intake, **arguments}
    options.pop("pretrain", None)
    if settings.task is Classifier:
        options["classes"] = getattr(options.get("start"), "classes", None) or data.classes
        branches = (options["branches"] or {}).items()
        options["branches"] = {key: _with_patterns_filled(spec, items) for key, spec in branches}
    elif not _has_masks(items):
        ranks.fail(NEEDS_MASKS)
    tasks: list[Task] = []
    torch.manual_seed(_seed_of_fold(settings))
    ranks.on_each(lambda: tasks.append(settings.task(**options)))
    return tasks[0]


def _seed_of_fold(settings: Settings) -> int:
    """Return a seed for this fold alone, so that lucky initial weights do not pass for a gain.

    A frozen branch with random weights is one extractor for all folds, which then share the seed.
    """
    seed: int = settings.config["seed_everything"]
    specs = [settings.model.get("backbone"), *(settings.model.get("branches") or {}).values()]
    is_shared = any(spec and spec.frozen and not spec.is_pretrained for spec in specs)
    return derived_seed(seed, settings.data.fold) if settings.data.fold and not is_shared else seed


def _with_patterns_filled(spec: BranchSpec, items: Sequence[Item]) -> BranchSpec:
    """Replace each pattern with a `*` among a branch's columns by the headings that match it."""
    if not any("*" in name for name in spec.columns):
        return spec
    headings = dict.fromkeys(heading for item in items for heading in item.columns)
    names = list(
        dict.fromkeys(h for name in spec.columns for h in matching_columns(name, headings))
    )
    cells = (item.columns.get(find_column(name, headings), "") for item in items for name in names)
    return replace(spec, columns=names, options={"numbers": None not in map(number, cells)})


def _has_masks(items: Sequence[Item]) -> bool:
    return all(item.lungs and item.lesions for item in items)


def _needs_unet(settings: Settings) -> bool:
    if settings.task is not Classifier:
        return False
    model = settings.model
    specs = branch_specs(model["backbone"], model["branches"], blank_lungs=model["blank_lungs"])
    return any(spec.needs_unet for spec in specs.values())


def pretraining_head(settings: Settings) -> HeadSpec | None:
    """Return the head under which the backbone is trained first, if it is."""
    if settings.task is not Classifier:
        return None
    head: HeadSpec | None = settings.model["pretrain"]
    backbone, final_head = settings.model["backbone"], settings.model["head"]
    learns = backbone is not None and not backbone.frozen
    if head is None and learns and hasattr(fitted_head(final_head.kind), "attention"):
        head = replace(final_head, kind="fc")  # A head over whole scans needs fixed features.
    if head is not None and (not learns or fitted_head(head.kind)):
        raise CovnetError(
            "model.pretrain needs an fc head and a backbone that is not frozen. To do without it, "
            "set --model.pretrain=null."
        )
    return head


def _cnn_settings(settings: Settings, head: HeadSpec) -> Settings:
    config = copy.deepcopy(settings.config)
    config["model"] |= {"branches": {}, "head": asdict(head), "pretrain": None, "fusion": "concat"}
    config["model"]["backbone"]["keep"] = None
    alone = Settings([_shortened(config, settings)], is_stored=True)
    alone.data.found = settings.data.found
    return alone


def _unet_stage(settings: Settings, folder: RunFolder) -> Stage:
    """The U-Net trains on the run's data if that has masks, and otherwise on its recipe's."""
    config, name = copy.deepcopy(settings.config), settings.model["segmenter"]
    recipe = stored_config(find_config(name), only=("task", "model", "data", "trainer.max_epochs"))
    if recipe.get("task") != "segmentation":
        raise CovnetError(f"model.segmenter must be a U-Net's recipe or run, not {name}.")
    shared = {key: config[key] for key in ("seed_everything", "trainer", "report", "wandb", "test")}
    alone = Settings([recipe], is_stored=True).config
    limits = [one["trainer"]["max_epochs"] or -1 for one in (config, alone)]
    shared["trainer"]["max_epochs"] = min((limit for limit in limits if limit > 0), default=-1)
    if has_masks := _has_masks(settings.data.found.items):
        shared["data"] = config["data"] | {k: alone["data"][k] for k in ("batch_size", "views")}
    config = _shortened(stack([recipe, shared, {"recipe": Path(name).stem}]), settings)
    return replace(Stage.of(Settings([config], is_stored=True), folder), has_own_data=not has_masks)


def _shortened(config: Config, settings: Settings) -> Config:
    """Under `fast_dev_run`, take one step and still write the checkpoint for the next stage."""
    if not settings.trainer["fast_dev_run"]:
        return config
    trainer = {"fast_dev_run": False, "max_steps": 1, "limit_val_batches": 1}
    return stack([config, {"trainer": trainer, "test": False, "wandb.mode": "disabled"}])
