"""Telling an axial chest CT in a lung window from other images."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from covnet.segmentation.inference.air import aerated, interior
from covnet.segmentation.unet import UNet

VIEWS = ("chest", "reformat", "window", "other")
"""An axial chest in a lung window, a coronal or sagittal view, another window, and the rest."""

_BINS = 16
_LAYOUT_SIDE = 7
_HIDDEN = 64
_AERATED_SHARE = 0.25  # With less air than this share, a lung counts for less than its area.


def describe(unet: UNet, slices: Tensor) -> tuple[Tensor, Tensor]:
    """Return two areas ``(N, 2)`` of whole slices, and features ``(N, F)`` that tell their view.

    The second area is all that the U-Net takes for lung. The first is the same as far as it holds
    air. The features are those of the U-Net's encoder, the layout of the lungs, and histograms of
    grey levels.
    """
    stages = unet.encode(slices)
    lungs = unet.decode(stages)[:, :1, : slices.size(2), : slices.size(3)].sigmoid()
    marked = lungs > 0.5
    centres = torch.linspace(0, 1, _BINS, device=slices.device)[:, None, None]
    bins = (1 - (_BINS - 1) * (slices - centres).abs()).clamp(min=0)
    lung_histogram = (bins * lungs).sum((2, 3)) / (lungs.sum((2, 3)) + 1)
    features = [stage.mean((2, 3)) for stage in stages[-2:]] + [stages[-1].amax((2, 3))]
    features += [F.adaptive_avg_pool2d(lungs, _LAYOUT_SIDE).flatten(1)]
    features += [bins.mean((2, 3)).sqrt(), lung_histogram.sqrt()]
    marked_area, air_area = (
        mask.float().mean((1, 2, 3)) for mask in (marked, interior(marked) & aerated(slices))
    )
    aerated_area = marked_area.minimum(air_area / _AERATED_SHARE)
    return torch.stack([aerated_area, marked_area], 1), torch.cat(features, dim=1)


def view_classifier(features: int) -> nn.Sequential:
    """Return a small network from the features of :func:`describe` to the logits of `VIEWS`."""
    return nn.Sequential(
        nn.BatchNorm1d(features, affine=False),
        nn.Dropout(0.3),
        nn.Linear(features, _HIDDEN),
        nn.ReLU(),
        nn.Linear(_HIDDEN, len(VIEWS)),
    )
