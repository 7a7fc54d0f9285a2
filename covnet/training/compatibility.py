"""The few cases in which one of Lightning's callbacks cannot work with a task."""

from collections.abc import Collection, Iterable

from pytorch_lightning import Callback, LightningModule
from pytorch_lightning.callbacks import (
    BackboneFinetuning,
    BaseFinetuning,
    BatchSizeFinder,
    GradientAccumulationScheduler,
    LearningRateFinder,
    ModelPruning,
    SpikeDetection,
    StochasticWeightAveraging,
    WeightAveraging,
)
from torch import nn

from covnet.errors import CovnetError

FINDERS = (LearningRateFinder, BatchSizeFinder)
AVERAGERS = (WeightAveraging, StochasticWeightAveraging)
_ABOUT_GRADIENTS = (
    *FINDERS,
    *AVERAGERS,
    *(BaseFinetuning, GradientAccumulationScheduler, ModelPruning, SpikeDetection),
)


def check_callbacks(
    task: LightningModule, fixed: Collection[nn.Module], callbacks: Iterable[Callback], devices: int
) -> None:
    """Refuse a callback that would have no effect or give a wrong model, by name and with why.

    Args:
        task: The task.
        fixed: Its modules whose own tensors must not change.
        callbacks: The Trainer's callbacks.
        devices: The number of processes that train.
    """
    for callback in callbacks:
        if reason := _obstacle(callback, task, fixed, devices):
            raise CovnetError(f"{type(callback).__name__} cannot be used here: {reason}")


def _obstacle(
    callback: Callback, task: LightningModule, fixed: Collection[nn.Module], devices: int
) -> str | None:
    trainable = [module for module in task.modules() if module not in fixed]
    if isinstance(callback, _ABOUT_GRADIENTS) and not any(
        list(module.parameters(recurse=False)) for module in trainable
    ):
        return "the head is fitted once, without gradients. Use the head fc."
    if isinstance(callback, BaseFinetuning) and devices > 1:
        return (
            "DDP would not synchronise the weights that it unfreezes. Use one device, or "
            "`trained_stages`."
        )
    if isinstance(callback, BackboneFinetuning):
        backbone = getattr(task, "backbone", None)
        if backbone is None or any(module in fixed for module in backbone.modules()):
            return "it needs a classifier with a backbone, without `frozen` or `trained_stages`."
    if isinstance(callback, ModelPruning):
        if not callback._make_pruning_permanent:
            return "without make_pruning_permanent, its checkpoints could not be loaded."
        pruned = callback.filter_parameters_to_prune(callback._parameters_to_prune)
        modules = [module for module, _ in pruned] or list(task.modules())
        if any(module in fixed and list(module.parameters(recurse=False)) for module in modules):
            return (
                "it would prune frozen weights, whose features and masks are cached. Name the "
                "trained layers in parameters_to_prune, or freeze nothing."
            )
    return None
