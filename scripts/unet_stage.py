"""One stage of training the built-in U-Net."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from covnet.segmentation import MaskAugmentation, UNet, segmentation_loss
from scripts.sampling import Sampler

CLOSE_UP_SIDE = 192
SCOUT_SIDE = 112

# The batches that are drawn in turn: how many samples each has, and how they are augmented.
_BATCHES = [
    (12, MaskAugmentation(size=SCOUT_SIDE, close_up=0.25, turn=0.4, zoom=(0.7, 1.3), dome=0)),
    *[
        (8, MaskAugmentation(size=side, close_up=0.9, turn=0.4, zoom=(0.8, 1.15), dome=0))
        for side in (CLOSE_UP_SIDE, 160, CLOSE_UP_SIDE)
    ],
]


@dataclass(frozen=True)
class Stage:
    """A stretch of training, with its own schedule of learning rates.

    Attributes:
        name: The name of the file that keeps its weights.
        with_test_patients: Whether it also trains on the test patients.
        steps: The number of batches.
        rate: The greatest learning rate.
        warm_up: The number of first steps, over which the learning rate rises from 0.
        cool_down: The number of last steps, over which it falls to 0.
        fixed_statistics_from: The step from which batch norm uses its running statistics. Whole
            slices and close-ups have different batch statistics, and inference has only one set.
        base_weight: How many times a slice through the bases of the lungs counts.
    """

    name: str
    with_test_patients: bool
    steps: int
    rate: float
    warm_up: int
    cool_down: int
    fixed_statistics_from: int
    base_weight: int = 1

    def rate_factor(self, step: int) -> float:
        """Return the learning rate of a step, as a share of the greatest."""
        return min((step + 1) / self.warm_up, (self.steps - step) / self.cool_down, 1)


def train(unet: UNet, sampler: Sampler, stage: Stage) -> Iterator[float]:
    """Train through a stage, and yield the loss of each step."""
    unet.to(memory_format=torch.channels_last).train()
    norms = [module for module in unet.modules() if isinstance(module, nn.BatchNorm2d)]
    for norm in norms:
        norm.momentum = 0.01
    # The pretrained edge filters are good as they are, and their gradient is slow.
    for name in ("conv1", "bn1"):
        unet.encoder.get_submodule(name).requires_grad_(False)
    groups: list[dict[str, Any]] = [
        {"params": unet.encoder.parameters(), "lr": stage.rate / 2},
        {"params": [*unet.decoder.parameters(), *unet.head.parameters()]},
    ]
    optimizer = torch.optim.AdamW(
        groups, lr=stage.rate, betas=(0.9, 0.99), weight_decay=0.03, fused=True
    )
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, stage.rate_factor)
    for step in range(stage.steps):
        for norm in norms:
            norm.train(step < stage.fixed_statistics_from)
        slices, masks = sampler.batch(*_BATCHES[step % len(_BATCHES)])
        with torch.autocast("cpu", torch.bfloat16):
            logits = unet(slices)
        loss = _loss(logits, masks)
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(unet.parameters(), 2.0)
        optimizer.step()
        schedule.step()
        yield loss.item()
    unet.eval()


def _loss(logits: Tensor, masks: Tensor) -> Tensor:
    """Dice by slice attends to small and false lesions; Dice by batch keeps it from timidity."""
    pooled = segmentation_loss(logits.transpose(0, 1)[None], masks.transpose(0, 1)[None])
    return segmentation_loss(logits, masks).mean() + pooled[0]
