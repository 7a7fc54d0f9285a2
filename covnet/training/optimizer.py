"""The optimiser and its schedule."""

import math
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch.optim.lr_scheduler import LambdaLR, LRScheduler, ReduceLROnPlateau

from covnet.errors import CovnetError, suggestion

_FUSED = ("adam", "adamw")
_OF_TIMM = {"sgd": "momentum"}  # timm's sgd is Nesterov's


@dataclass(frozen=True)
class Optimization:
    """How the weights are trained.

    Args:
        name: The optimiser: adam, adamw, sgd, or any other of timm's, such as radam or lamb.
        lr: The learning rate.
        pretrained_lr: The rate of weights that start pretrained.
        window_lr: The rate of a learnable window.
        weight_decay: The optimiser's weight decay. A window has none.
        momentum: SGD's momentum.
        schedule: How the rates change from epoch to epoch.
        factor: What `step` and `plateau` multiply the rates by.
        every: `step` does so after this many epochs, `plateau` after this many without a better
            validation loss.
        patience: Stop after this many epochs without a better `monitor`; null never stops.
        monitor: What picks the best epoch: val/loss, val/auc, val/accuracy or
            val/balanced_accuracy; for a U-Net val/loss, val/lung_dice or val/lesion_dice.
        warmup: The rates rise from 0, step by step, over this many epochs.
        options: Further keyword arguments of the optimiser, such as betas.
    """

    name: str = "adam"
    lr: float = 4e-4
    pretrained_lr: float = 1e-5
    window_lr: float = 2e-2
    weight_decay: float = 0.0
    momentum: float = 0.9
    schedule: Literal["constant", "cosine", "step", "plateau"] = "constant"
    factor: float = 0.2
    every: int = 3
    patience: int | None = 10
    monitor: str = "val/loss"
    warmup: float = 0.0
    options: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        rates = (self.lr, self.pretrained_lr, self.window_lr, self.weight_decay, self.momentum)
        if (
            min(*rates, self.warmup) < 0
            or not 0 < self.factor < 1
            or min(self.every, self.patience or 1) < 1
        ):
            raise CovnetError(
                "model.optimizer needs rates and a warmup of 0 or more, a factor between 0 and 1, "
                "and `every` and `patience` of 1 or more."
            )

    def fusing(self, *, allowed: bool) -> dict[str, bool]:
        """Return the setting for an optimiser's one-kernel form, if it has one."""
        return {"fused": allowed} if self.name in _FUSED else {}

    def optimizer(self, groups: list[dict[str, Any]], *, fused: bool) -> torch.optim.Optimizer:
        """Return the optimiser over parameter groups, which may set their own rate."""
        from timm import optim

        # Those of the second order need a backward pass of their own, and others another package.
        names = optim.list_optimizers(exclude_filters=["adahessian", "bnb*", "fused*"])
        if self.name not in names:
            raise CovnetError(
                f"There is no optimiser {self.name!r}.{suggestion(self.name, map(str, names))} "
                "`timm.optim.list_optimizers()` lists them."
            )
        options: dict[str, Any] = self.fusing(allowed=fused) | self.options
        name, rates = (
            _OF_TIMM.get(self.name, self.name),
            (self.lr, self.weight_decay, self.momentum),
        )
        try:
            return optim.create_optimizer_v2(groups, name, *rates, **options)
        except (TypeError, ValueError) as error:
            raise CovnetError(f"The optimiser {self.name} cannot be made: {error}.") from error

    def scheduler(self, optimizer: torch.optim.Optimizer, epochs: int) -> LRScheduler:
        """Return the schedule, to be stepped once an epoch."""
        if self.schedule == "plateau":
            return ReduceLROnPlateau(optimizer, factor=self.factor, patience=self.every - 1)
        if self.schedule == "cosine":
            if epochs < 1:
                raise CovnetError("A cosine schedule needs --trainer.max_epochs.")
            return LambdaLR(optimizer, lambda epoch: (1 + math.cos(math.pi * epoch / epochs)) / 2)
        factor = self.factor if self.schedule == "step" else 1.0
        return LambdaLR(optimizer, lambda epoch: factor ** (epoch // self.every))
