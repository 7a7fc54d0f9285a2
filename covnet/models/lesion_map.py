"""A branch that describes what the segmenter has found, and never sees the slice itself."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from covnet.imaging import resize
from covnet.models.masks import lesion_logits

_SIDE = 64
_CELL = 4
_RANKS = (1, 2, 4, 8, 16, 32)
_RIM = 9  # The outer band of a lung is about half as wide as this window.
_FLOOR = 1e-4


class LesionMap(nn.Module):
    """Maps (B, 1, S, S) lungs and lesion scores to the lesions' amount, peak, side and depth.

    No feature changes when a slice is mirrored from left to right.
    """

    input_masks = ("lungs", "lesion_score")
    """The masks that it takes in place of the slice, in the order of `forward`."""

    names = (
        *(f"peak_{rank}" for rank in _RANKS),
        *("amount", "amount_worse_side", "amount_better_side", "amount_rim", "amount_core"),
        *("amount_front", "amount_back"),
    )
    """The features: the log-odds of the n-th highest cell, and then log shares of lung."""

    def forward(self, lungs: Tensor, lesion_score: Tensor) -> Tensor:
        """Return (B, 13) features."""
        with torch.autocast(lungs.device.type, enabled=False):
            lesions = resize(lesion_logits(lesion_score).sigmoid(), (_SIDE, _SIDE))
            lungs = resize(lungs, (_SIDE, _SIDE))
            cells = functional.avg_pool2d(lesions, _CELL).flatten(1).topk(max(_RANKS)).values
            peaks = torch.stack([cells[:, rank - 1] for rank in _RANKS], 1).logit(1e-6)

            def amount(where: Tensor | float) -> Tensor:
                lesion, lung = ((mask * where).sum((1, 2, 3)) for mask in (lesions, lungs))
                return (lesion / (lung + 8) + _FLOOR).log()

            image_left, front = _before_centre(lungs, 3), _before_centre(lungs, 2)
            core = functional.avg_pool2d(lungs, _RIM, 1, _RIM // 2) ** 4
            sides = amount(image_left), amount(1 - image_left)
            amounts = [amount(1.0), torch.maximum(*sides), torch.minimum(*sides)]
            amounts += [amount(1 - core), amount(core), amount(front), amount(1 - front)]
            return torch.cat([peaks, torch.stack(amounts, 1)], 1)


def _before_centre(lungs: Tensor, axis: int) -> Tensor:
    """Return 1 for the rows or columns ahead of the lungs' centre, and 0 for those behind it."""
    places = torch.arange(_SIDE, device=lungs.device).view([-1] + [1] * (3 - axis))
    weights = lungs + _FLOOR
    centre = (weights * places).sum((2, 3), keepdim=True) / weights.sum((2, 3), keepdim=True)
    return (centre - places + 0.5).clamp(0, 1)
