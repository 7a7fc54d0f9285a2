"""One stage of training the built-in U-Net."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from covnet.segmentation import MaskAugmentation, UNet, segmentation_loss
from scripts.sampling import Sampler

CLOSE_UP_SIDE = 192
SCOUT_SIDE = 112

# The batches in turn: how many samples, and how they are made.
_BATCHES = [
    (12, MaskAugmentation(size=SCOUT_SIDE, close_up=0.25, turn=0.4, zoom=(0.7, 1.3), dome=0)),
    *[
        (8, MaskAugmentation(size=side, close_up=0.9, turn=0.4, zoom=(0.8, 1.15), dome=0))
        for side in (CLOSE_UP_SIDE, 160, CLOSE_UP_SIDE)
    ],
]
_WARM_UP = 0.03
# Scouts and close-ups have different batch statistics, so the last steps use their fixed mean.
_FIXED_STATISTICS = 0.25


def train(unet: UNet, sampler: Sampler, steps: int, rate: float) -> Iterator[float]:
    """Train on three batches of close-ups to each one of whole slices, and yield each loss."""
    unet.to(memory_format=torch.channels_last).train()
    norms = [module for module in unet.modules() if isinstance(module, nn.BatchNorm2d)]
    for norm in norms:
        norm.momentum = 0.01
    # The pretrained edge filters are good as they are, and their gradient is slow.
    for name in ("conv1", "bn1"):
        unet.encoder.get_submodule(name).requires_grad_(False)
    groups: list[dict[str, Any]] = [
        {"params": unet.encoder.parameters(), "lr": rate / 2},
        {"params": [*unet.decoder.parameters(), *unet.head.parameters()]},
    ]
    optimizer = torch.optim.AdamW(groups, lr=rate, betas=(0.9, 0.99), weight_decay=0.03, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / (_WARM_UP * steps), 1 - step / steps)
    )
    for step in range(steps):
        for norm in norms:
            norm.train(step < (1 - _FIXED_STATISTICS) * steps)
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
