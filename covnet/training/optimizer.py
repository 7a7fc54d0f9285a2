"""The optimiser and its schedule."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch.optim.lr_scheduler import LRScheduler

from covnet.errors import CovnetError, suggestion
from covnet.training.history import Record, plateaus

_FUSED = ("adam", "adamw")
_OF_TIMM = {"sgd": "momentum"}  # What timm calls sgd has Nesterov's momentum.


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
        patience: Stop at the first validation that is no better in its `monitor` than one at least
            this many epochs before; null never stops.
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

    @property
    def has_momentum(self) -> bool:
        """Whether the optimiser takes `momentum`."""
        from timm import optim

        return optim.get_optimizer_info(self._timm_name()).has_momentum

    def _timm_name(self) -> str:
        from timm import optim

        # Those of the second order need a backward pass of their own, and others another package.
        names = optim.list_optimizers(exclude_filters=["adahessian", "bnb*", "fused*"])
        if self.name not in names:
            raise CovnetError(
                f"There is no optimiser {self.name!r}.{suggestion(self.name, map(str, names))} "
                "`timm.optim.list_optimizers()` lists them."
            )
        return _OF_TIMM.get(self.name, self.name)

    def check(self) -> None:
        """Refuse a name or options from which no optimiser can be made."""
        self.optimizer([{"params": [torch.zeros(1, 1)]}], fused=False)

    def fusing(self, *, allowed: bool) -> dict[str, bool | None]:
        """Return the setting for an optimiser's one-kernel form, if it has one."""
        if self.name not in _FUSED:
            return {}
        # With `fused=False`, torch would also give up its `foreach` form, and loop over tensors.
        return {"fused": allowed or None}

    def optimizer(self, groups: list[dict[str, Any]], *, fused: bool) -> torch.optim.Optimizer:
        """Return the optimiser over parameter groups, which may set their own rate."""
        from timm import optim

        options: dict[str, Any] = self.fusing(allowed=fused) | self.options
        name, rates = self._timm_name(), (self.lr, self.weight_decay, self.momentum)
        try:
            return optim.create_optimizer_v2(groups, name, *rates, **options)
        except (TypeError, ValueError) as error:
            raise CovnetError(f"The optimiser {self.name} cannot be made: {error}.") from error

    def rate_factor(
        self, epoch: int, share: float, max_epochs: int, history: Sequence[Record]
    ) -> float:
        """Return what the rates are multiplied by in one step.

        Args:
            epoch: The step's epoch, counted from 0.
            share: The share of that epoch that is done after the step.
            max_epochs: The length of a cosine schedule.
            history: The records of the earlier epochs.

        Example:
            >>> Optimization(warmup=2, schedule="step", every=1).rate_factor(0, 0.5, 9, [])
            0.25
        """
        factor = min((epoch + share) / self.warmup, 1.0) if self.warmup else 1.0
        match self.schedule:
            case "cosine":
                return factor * (1 + math.cos(math.pi * epoch / max_epochs)) / 2
            case "step":
                return factor * self.factor ** (epoch // self.every)
            case "plateau":
                return factor * self.factor ** plateaus(history, self.every)
        return factor


class Schedule(LRScheduler):
    """Sets each learning rate to its first value times a factor.

    The factor follows from the progress of training, and not from a count of calls. So it stays
    right after a resume, and when a callback changes how many batches are accumulated. A group of
    parameters that a callback adds later keeps the rate that the callback gives it.
    """

    def __init__(self, optimizer: torch.optim.Optimizer, factor: Callable[[], float]) -> None:
        self._factor = factor
        super().__init__(optimizer)

    def step(self, epoch: int | None = None) -> None:
        """Set the rates for the next optimiser step."""
        factor, groups = self._factor(), self.optimizer.param_groups
        for group, rate in zip(groups, self.base_lrs, strict=False):
            group["lr"] = rate * factor
        self._last_lr = [group["lr"] for group in groups]

    def state_dict(self) -> dict[str, Any]:
        """Return the first rates, which are all that it has to remember."""
        return {"base_lrs": self.base_lrs}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore the first rates, if the state has them."""
        self.base_lrs = state_dict.get("base_lrs", self.base_lrs)
