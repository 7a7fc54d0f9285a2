"""Applying a U-Net that was trained on crops to `lung_box`, as users' own U-Nets are."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor, nn

from covnet.imaging import Canvas
from covnet.segmentation.classical.masks import fuzzy_lungs, outside_air
from covnet.segmentation.probes import spread
from covnet.segmentation.unet import UNet
from covnet.tf32 import without_tf32

Box = tuple[slice, slice]

_BATCH = 4
MIRRORS: tuple[tuple[int, ...], ...] = ((), (-1,), (-2,), (-2, -1))
_SCOUTS = 12
_SCOUT_MARGIN = 0.2
_NEIGHBOUR_WEIGHT = 0.4
_SHARE_OF_LARGEST = 0.05


def lung_box(lungs: Tensor, margin: float = 0.04) -> Box:
    """The rows and columns that hold every lung of ``(..., H, W)``; all, if there is none.

    :func:`segment` shows the U-Net this box, so training slices should be cropped to it too.

    Args:
        lungs: A bool mask.
        margin: Added on each side, as a share of the box's height or width.

    Example:
        >>> lungs = torch.zeros(100, 100, dtype=torch.bool)
        >>> lungs[20:70, 0:50] = True
        >>> lung_box(lungs)
        (slice(18, 72, None), slice(0, 52, None))
    """
    shadow = lungs.reshape(-1, *lungs.shape[-2:]).any(0)

    def span(occupied: Tensor) -> slice:
        indices = occupied.nonzero()[:, 0].tolist() or [0, len(occupied) - 1]
        start, stop = indices[0], indices[-1] + 1
        extra = round(margin * (stop - start))
        return slice(max(start - extra, 0), min(stop + extra, len(occupied)))

    return span(shadow.any(1)), span(shadow.any(0))


@without_tf32()
def segment(
    unet: UNet, canvas: Canvas, slices: Tensor, *, crop: bool = True
) -> tuple[Tensor, Tensor]:
    """Mark the lungs and lesions of one scan.

    The U-Net sees the scan cropped to its lungs, and its answers for four mirrored views are
    averaged. The air around the patient is never lung, and marks far smaller than the lungs and
    apart from them, such as bowel gas, are dropped. Lesions count only within lungs, and a
    doubtful one needs support from a neighbouring slice.

    Args:
        unet: Run in eval mode on its own device, a few slices at a time.
        canvas: The one that it was trained on.
        slices: ``(N, 1, H, W)`` in [0, 1]: one image, or a volume's slices in order.
        crop: False for a U-Net trained on slices that were not cropped to :func:`lung_box`.

    Returns:
        Lungs and lesions, each bool ``(N, H, W)`` on the device of the slices.
    """
    with evaluating(unet):
        box = _find_box(unet, canvas, slices) if crop else (slice(None), slice(None))
        return _mark(unet, canvas, slices, box, views=len(MIRRORS))


def boxed_probabilities(unet: UNet, canvas: Canvas, slices: Tensor) -> Tensor:
    """The probabilities ``(N, 2, H, W)`` from one view of each slice's own box, on the CPU."""
    result = torch.zeros(len(slices), 2, *slices.shape[-2:])
    with evaluating(unet):
        for index in range(len(slices)):
            one = slices[index : index + 1]
            box = _find_box(unet, canvas, one)
            target = result[index : index + 1, :, box[0], box[1]]
            maps = _maps(unet, canvas, one, box, views=1).float()
            target.copy_(canvas.restore(maps, (target.size(2), target.size(3))))
    return result


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Put a module in eval mode and turn gradients off, and restore both afterwards."""
    was_training = module.training
    module.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        module.train(was_training)


def _find_box(unet: UNet, canvas: Canvas, slices: Tensor) -> Box:
    # Grey alone misses dense lung, so it only tells the U-Net roughly where to look.
    scouts = slices[spread(len(slices), _SCOUTS)]
    rough = lung_box(fuzzy_lungs(scouts), _SCOUT_MARGIN)
    return lung_box(_mark(unet, canvas, scouts, rough, views=1)[0])


def _mark(
    unet: UNet, canvas: Canvas, slices: Tensor, box: Box, views: int
) -> tuple[Tensor, Tensor]:
    height, width = slices[..., box[0], box[1]].shape[-2:]
    # Filled in place, since a CPU's bf16 autocast refuses to concatenate float16.
    maps = torch.empty(len(slices), 2, canvas.size, canvas.size, dtype=torch.float16)
    for target, part in zip(maps.split(_BATCH), slices.split(_BATCH), strict=True):
        target.copy_(_maps(unet, canvas, part, box, views))
    # On the canvas, labelling the parts takes a fraction of the memory of the scan's own grid.
    maps[:, 0].masked_fill_(strays(maps[:, 0] > 0.5), 0)
    # Vessels and grazed ribs pass for lesion on one slice; a lesion tends to go on in the next.
    order = torch.arange(len(maps))
    above, below = (maps[(order + step).clamp(0, len(maps) - 1), 1] for step in (-1, 1))
    maps[:, 1].lerp_((above + below) / 2, _NEIGHBOUR_WEIGHT)
    masks = slices.new_zeros((2, len(slices), *slices.shape[-2:]), dtype=torch.bool)
    for start in range(0, len(slices), _BATCH):
        batch = slice(start, start + _BATCH)
        marked = canvas.restore(maps[batch].float(), (height, width)) > 0.5
        masks[:, batch, box[0], box[1]] = marked.transpose(0, 1)
    lungs, lesions = masks
    return lungs, lesions.logical_and_(lungs)


def _maps(unet: UNet, canvas: Canvas, slices: Tensor, box: Box, views: int) -> Tensor:
    """The probabilities of lung and lesion within the box, on the canvas."""
    batch = canvas(slices[..., box[0], box[1]]).to(unet.mean)
    maps = mean_of_views(unet, batch, views).cpu()
    # In a crop, air beside the neck looks like lung; only the whole slice tells them apart.
    maps[:, :1] *= 1 - canvas(outside_air(slices)[..., box[0], box[1]].float()).cpu()
    return maps


def mean_of_views(unet: UNet, batch: Tensor, views: int) -> Tensor:
    """The mean probabilities of a batch as it is and in up to three mirrored views."""
    mirrored = [unet(batch.flip(axes)).flip(axes).sigmoid() for axes in MIRRORS[:views]]
    return torch.stack(mirrored).mean(0)


def strays(lungs: Tensor) -> Tensor:
    """The connected parts of a mask ``(N, H, W)`` that are small beside its largest."""
    labels, _ = ndimage.label(lungs.numpy())
    sizes = np.bincount(labels[lungs.numpy()], minlength=1)
    return lungs & torch.from_numpy((sizes < _SHARE_OF_LARGEST * sizes.max())[labels])
