"""Refusing a setting that would have no effect.

A later file may change a model such that some earlier settings fall away, as `frozen.yaml` does to
a recipe's `pretrained_lr`. That is what overlays are for. A setting is refused only if it has no
effect in the end, and had none when it was given.
"""

import inspect
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from typing import Any

from covnet import registry
from covnet.config.merging import Config, leaves
from covnet.data.module import SliceData
from covnet.data.splits import PublishedSplit
from covnet.descriptors import DESCRIPTORS
from covnet.errors import CovnetError
from covnet.imaging import SLICE_STEP
from covnet.models import BranchSpec, HeadSpec
from covnet.models.backbones import is_timm
from covnet.models.heads import fitted_head, settings_read_by
from covnet.models.specs import OF_STAGES
from covnet.training import Loss, Optimization
from covnet.training.classifier import is_recipe

log = logging.getLogger(__name__)

Idle = Iterator[tuple[str, str]]
"""Dotted keys of settings that differ from their default and have no effect, each with why."""

_OF_GRADIENT_STEPS = {
    "callbacks": None,
    "accumulate_grad_batches": 1,
    "gradient_clip_val": None,
    "gradient_clip_algorithm": None,
    "overfit_batches": 0,
    "check_val_every_n_epoch": 1,
    "val_check_interval": None,
    "min_epochs": None,
    "min_steps": None,
    "profiler": None,
    "plugins": None,
}
# A recipe may say how its paper splits and augments, for the user to turn on.
_IN_RESERVE = ("data.published", "model.augmentation")
_OF_WEIGHTS = ("frozen", "trained_stages")
_OF_PIXELS = (*_OF_WEIGHTS, "weights", "pooling", "stages", "region", "mask", "size")


def refuse_idle_settings(
    config: Config, layers: Sequence[Config], config_after: Callable[[int], Config | None]
) -> None:
    """Refuse the settings that never had an effect.

    Args:
        config: All settings, as the parser gives them.
        layers: The files and the overrides that they came from.
        config_after: Gives all settings after some number of layers, or None if those are invalid.
    """
    for key, reason in idle_settings(config):
        givers = [
            number
            for number, layer in enumerate(layers)
            if any(
                f"{given.removesuffix('+')}.".startswith(f"{key}.") for given, _ in leaves(layer)
            )
        ]
        if not givers or _may_hold_idle(layers[givers[-1]], key):
            continue
        is_last = givers[-1] == len(layers) - 1
        if not is_last and key not in dict(idle_settings(config_after(givers[-1] + 1))):
            continue
        if "WANDB_SWEEP_ID" not in os.environ:
            raise CovnetError(f"{key} would have no effect: {reason}. Omit that setting.")
        # A sweep draws all its parameters for every trial, also those of a part that it drops.
        log.info("In this trial, %s has no effect: %s.", key, reason)


def _may_hold_idle(layer: Config, key: str) -> bool:
    """Say whether a layer is a run's `config.yaml`, or a recipe that holds a setting in reserve."""
    is_of_run = {"recipe", "run_dir", "seed_everything", "task", "test"} <= layer.keys()
    has_model = bool({"backbone", "branches", "unet"} & set(layer.get("model") or ()))
    return is_of_run or (has_model and key.startswith(_IN_RESERVE))


def idle_settings(config: Config | None) -> Idle:
    """Yield the settings that have no effect on a run."""
    if config is None:
        return
    model, trainer = config["model"], config["trainer"]
    if not any(map(model.get, ("backbone", "branches", "unet"))):
        return  # Settings without a model only name data for another command.
    yield from _of_data(config["data"])
    if trainer["gradient_clip_algorithm"] and not trainer["gradient_clip_val"]:
        yield "trainer.gradient_clip_algorithm", "trainer.gradient_clip_val is not set"
    if config["wandb"]["pictures"] and not config["report"]["errors"]:
        yield "wandb.pictures", "report.errors is 0"
    if config["task"] == "segmentation":
        unet = model["unet"]
        is_pretrained = unet["encoder"] and (unet["pretrained"] or unet["weights"])
        yield from _of_optimizer(model, trains_pretrained=bool(is_pretrained))
        if config["report"]["subgroups"]:
            yield "report.subgroups", "a U-Net's report has no subgroups"
    else:
        yield from _of_classifier(config)


def _changed(section: str, values: Config, usual: Any, names: Sequence[str], reason: str) -> Idle:
    defaults = usual if isinstance(usual, dict) else asdict(usual)
    for name in names:
        if values[name] != defaults[name]:
            yield f"{section}.{name}", reason


def _of_data(data: Config) -> Idle:
    if data["protocol"] != "published":
        reason = "it belongs to --data.protocol=published"
        published = data["published"]
        yield from _changed("data.published", published, PublishedSplit(), [*published], reason)
    if data["group"]:
        reason = "each value of data.group is a fold"
        yield from _changed("data", data, {"folds": SliceData.folds}, ["folds"], reason)
    if data["open_lungs"] == "all" and data["slice_step"]:
        reason = "with `open_lungs: all`, every slice is taken"
        yield from _changed("data", data, {"slice_step": SLICE_STEP}, ["slice_step"], reason)


def _of_classifier(config: Config) -> Idle:
    model = config["model"]
    places = {"model.backbone": model["backbone"]}
    places |= {f"model.branches.{key}": spec for key, spec in (model["branches"] or {}).items()}
    specs = {
        place: BranchSpec(**values).under(place.rpartition(".")[2])
        for place, values in places.items()
        if values is not None
    }
    for place, spec in specs.items():
        yield from _of_branch(place, places[place], spec, blank_lungs=model["blank_lungs"])
    needs_unet = model["blank_lungs"] or any(spec.needs_unet for spec in specs.values())
    if model["segmenter"] not in (None, "builtin") and not needs_unet:
        yield "model.segmenter", "no branch takes a U-Net's masks. Set a branch's `mask` to unet"
    for section in ("head", "pretrain"):
        if (head := model[section]) is not None:
            yield from _of_head(f"model.{section}", head)
    kind, backbone = model["head"]["kind"], specs.get("model.backbone")
    if not (fitted := fitted_head(kind)) or (backbone is not None and not backbone.frozen):
        # Under a fitted head, a backbone that is not frozen is trained in a stage of its own.
        yield from _of_loss(model["loss"])
        learning = (spec for spec in specs.values() if not spec.frozen and _is_from_library(spec))
        yield from _of_optimizer(model, trains_pretrained=any(s.is_pretrained for s in learning))
        return
    reason = f"the {kind} head is fitted once, without gradients. For training, use the head fc"
    yield from _changed("model.loss", model["loss"], Loss(), [*model["loss"]], reason)
    optimizer = model["optimizer"]
    yield from _changed("model.optimizer", optimizer, Optimization(), [*optimizer], reason)
    yield from _changed("model", model, {"compile": False}, ["compile"], reason)
    if not (needs_unet and is_recipe(model["segmenter"])):
        trainer = config["trainer"]
        yield from _changed("trainer", trainer, _OF_GRADIENT_STEPS, [*_OF_GRADIENT_STEPS], reason)
    if model["augmentation"] is not None and config["data"]["views"] == 1:
        yield "model.augmentation", "a fitted head sees augmented slices with data.views above 1"
    if model["balance"] is not True and not fitted.takes_class_weights:
        yield "model.balance", f"the {kind} head takes no class weights"


def _is_from_library(spec: BranchSpec) -> bool:
    return not spec.columns and spec.name not in registry.parts("extractor")


def _of_branch(place: str, values: Config, spec: BranchSpec, *, blank_lungs: bool) -> Idle:
    def changed(names: Sequence[str], reason: str) -> Idle:
        return _changed(place, values, BranchSpec(), names, reason)

    name = str(spec.name)
    if spec.columns:
        yield from changed(_OF_PIXELS, "a branch over columns does not look at the slice")
        return
    if blank_lungs:
        yield from changed(["region", "mask"], "model.blank_lungs decides what each branch sees")
    elif not spec.masks:
        yield from changed(["mask"], "the branch uses no mask. Set its `region` to lungs")
    if spec.frozen:
        yield from changed(["trained_stages"], "the branch is frozen. Set its `frozen` to false")
    if spec.pooling not in OF_STAGES or not is_timm(name):
        yield from changed(["stages"], "it needs a timm model, and `pooling: stages` or the like")
    if name in DESCRIPTORS and not registry.is_own("extractor", name):
        yield from changed(_OF_WEIGHTS, f"{name} has no weights")
        if spec.pooling != "lesions":
            yield from changed(["pooling"], f"{name} has no feature maps to pool")


def _of_head(section: str, head: Config) -> Idle:
    kind = head["kind"]
    unread = [name for name in head if name not in {"kind", "options", *settings_read_by(kind)}]
    yield from _changed(section, head, HeadSpec(), unread, f"the {kind} head has no such setting")
    if head["l2"] and "tolerance" not in unread:
        reason = "with a fixed l2, nothing is chosen"
        yield from _changed(section, head, HeadSpec(), ["tolerance"], reason)
    if kind == "fc" and not head["hidden"]:
        yield from _changed(section, head, HeadSpec(), ["dropout"], "the head has no hidden layer")


def _of_loss(loss: Config) -> Idle:
    parameters = inspect.signature(registry.find("loss", loss["name"])).parameters
    unread = [name for name in ("gamma", "label_smoothing") if name not in parameters]
    reason = f"the loss {loss['name']} has no such setting"
    yield from _changed("model.loss", loss, Loss(), unread, reason)


def _of_optimizer(model: Config, *, trains_pretrained: bool) -> Idle:
    def changed(names: Sequence[str], reason: str) -> Idle:
        return _changed("model.optimizer", model["optimizer"], Optimization(), names, reason)

    settings = Optimization(**model["optimizer"])
    if settings.schedule not in ("step", "plateau"):
        yield from changed(["factor", "every"], "it belongs to the schedules step and plateau")
    if settings.momentum != Optimization().momentum and not settings.has_momentum:
        yield from changed(["momentum"], f"{settings.name} has no such setting")
    if not trains_pretrained:
        yield from changed(["pretrained_lr"], "no pretrained weights of a library are trained")
    if model.get("window") is None:
        yield from changed(["window_lr"], "the model has no window")
