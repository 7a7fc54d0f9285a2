"""Applying a U-Net that knows only crops to `lung_box`, with one box for a whole scan.

`Masker` comes here only if its `scout` is None. That is so for stored U-Nets of formats 1 and 2,
and for those of format 3 that were trained without augmentation. No new run gives such a U-Net.
"""

import torch
from torch import Tensor

from covnet.imaging import Canvas
from covnet.process.tf32 import without_tf32
from covnet.segmentation.classical.masks import fuzzy_lungs, outside_air
from covnet.segmentation.inference.framing import Box, lung_box
from covnet.segmentation.inference.parts import small_parts
from covnet.segmentation.inference.passes import MIRRORS, evaluating, mean_of_views
from covnet.segmentation.probes import spread
from covnet.segmentation.unet import UNet

_BATCH = 4
_PROBED_SLICES = 12
_ROUGH_MARGIN = 0.2
_NEIGHBOUR_WEIGHT = 0.4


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
    """Return the probabilities ``(N, 2, H, W)`` of one view of each slice's box, on the CPU."""
    result = torch.zeros(len(slices), 2, *slices.shape[-2:])
    with evaluating(unet):
        for index in range(len(slices)):
            image = slices[index : index + 1]
            box = _find_box(unet, canvas, image)
            target = result[index : index + 1, :, box[0], box[1]]
            maps = _maps(unet, canvas, image, box, views=1).float()
            target.copy_(canvas.restore(maps, (target.size(2), target.size(3))))
    return result


def _find_box(unet: UNet, canvas: Canvas, slices: Tensor) -> Box:
    # The classical mask misses dense lung, so it only tells the U-Net roughly where to look.
    probes = slices[spread(len(slices), _PROBED_SLICES)]
    rough = lung_box(fuzzy_lungs(probes), _ROUGH_MARGIN)
    return lung_box(_mark(unet, canvas, probes, rough, views=1)[0])


def _mark(
    unet: UNet, canvas: Canvas, slices: Tensor, box: Box, views: int
) -> tuple[Tensor, Tensor]:
    height, width = slices[..., box[0], box[1]].shape[-2:]
    # Filled in place, since a CPU's bf16 autocast refuses to concatenate float16.
    maps = torch.empty(len(slices), 2, canvas.size, canvas.size, dtype=torch.float16)
    for target, part in zip(maps.split(_BATCH), slices.split(_BATCH), strict=True):
        target.copy_(_maps(unet, canvas, part, box, views))
    # On the canvas, labelling the parts takes a fraction of the memory of the scan's own grid.
    maps[:, 0].masked_fill_(small_parts(maps[:, 0] > 0.5), 0)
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
    """Return the probabilities of lung and lesion within the box, on the canvas."""
    batch = canvas(slices[..., box[0], box[1]]).to(unet.mean)
    maps = mean_of_views(unet, batch, views).cpu()
    # In a crop, air beside the neck looks like lung; only the whole slice tells them apart.
    maps[:, :1] *= 1 - canvas(outside_air(slices)[..., box[0], box[1]].float()).cpu()
    return maps
