"""The loss that U-Nets are trained with."""

import torch.nn.functional as F
from torch import Tensor


def segmentation_loss(logits: Tensor, masks: Tensor) -> Tensor:
    """Return binary cross-entropy plus soft Dice loss, averaged over the channels.

    Args:
        logits: ``(B, C, H, W)``.
        masks: The truth in the same shape, bool or in [0, 1].

    Returns:
        One value per sample, ``(B,)``, which does not depend on the rest of the batch.
    """
    # Sums over a slice overflow half precision.
    logits, masks = logits.float().flatten(2), masks.float().flatten(2)
    entropy = F.binary_cross_entropy_with_logits(logits, masks, reduction="none").mean(2)
    marked = logits.sigmoid()
    # The constant, a small share of the slice, lets an empty mask be matched.
    smooth = 1e-3
    dice = (2 * (marked * masks).mean(2) + smooth) / ((marked + masks).mean(2) + smooth)
    return (entropy + 1 - dice).mean(1)
