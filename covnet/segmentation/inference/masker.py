"""A trained U-Net, with the way in which it is shown a slice."""

import torch
from torch import Tensor, nn

from covnet.errors import CovnetError
from covnet.imaging import LUNG_WINDOW, Canvas, resize
from covnet.segmentation.inference.air import aerated, airless, drop_domes, widen
from covnet.segmentation.inference.field import Field
from covnet.segmentation.inference.framing import crop, lung_frames, paste
from covnet.segmentation.inference.one_box import (
    MIRRORS,
    boxed_probabilities,
    evaluating,
    mean_of_views,
    segment,
    strays,
)
from covnet.segmentation.unet import UNet
from covnet.tf32 import without_tf32

_BATCH = 8
# Halving a slice puts many pixels exactly between two grey levels. Without this, rounding noise
# would choose, and differently on each device and in an exported graph.
_TIE = 4e-6
_PARTS_SIDE = 128
# Fewer slices may lie too far apart to resemble their neighbours.
_DENSE_SLICES = 16


class Masker(nn.Module):
    """Marks lungs and lesions in slices ``(N, 1, H, W)`` in [0, 1], of any size.

    Args:
        unet: The network.
        canvas: The square on which the U-Net sees the lungs.
        scout: For a U-Net that knows whole slices too, such as the built-in one: the side at
            which it first looks for the lungs of each slice. None for a U-Net that was trained
            on crops to :func:`lung_box`, which is applied by :func:`segment`.
        hu_window: The Hounsfield units that were black and white in training.
    """

    def __init__(
        self,
        unet: UNet,
        canvas: Canvas,
        scout: int | None = None,
        hu_window: tuple[int, int] = LUNG_WINDOW,
    ) -> None:
        super().__init__()
        if scout is not None and (scout < 1 or canvas.fit != "stretch"):
            raise CovnetError("A scout needs a positive side, and a canvas whose fit is 'stretch'.")
        self.unet = unet
        self.canvas = canvas
        self.scout = scout
        self.hu_window = hu_window

    def forward(self, slices: Tensor) -> Tensor:
        """Return the logits ``(N, 2, H, W)`` of one pass. The other methods give better masks."""
        return self.canvas.restore(self.unet(self.canvas(slices)), (slices.size(2), slices.size(3)))

    @without_tf32()
    def probabilities(self, slices: Tensor) -> Tensor:
        """Return the probabilities of lung and lesion, float32 ``(N, 2, H, W)``, without gradient.

        A slice's result does not depend on the other slices in its batch, and lies on the
        module's device. A lesion is never more probable than the lung that holds it. With a
        `scout`, this is made of tensor operations alone, on the whole batch at once.
        """
        if self.scout is None:
            maps = boxed_probabilities(self.unet, self.canvas, slices).to(self.unet.mean.device)
        else:
            maps, frames = self._close_ups(slices, self._rough(slices, self.scout))
            maps = paste(maps, frames, (slices.size(2), slices.size(3)))
        return maps.minimum(maps[:, :1]).clamp(0, 1)

    @without_tf32()
    def segment(self, scan: Tensor) -> tuple[Tensor, Tensor]:
        """Return the lungs and lesions of one scan, each bool ``(N, H, W)`` on the scan's device.

        Marks that do not belong to the lungs in 3D, such as bowel gas or a brain, are dropped, so
        the slices must be in order, head first. A single image is averaged over four mirrored
        views instead.
        """
        if self.scout is None:
            return segment(self.unet, self.canvas, scan)
        field = Field.of(scan)
        whole = scan.new_zeros((2, len(scan), *scan.shape[2:]), dtype=torch.bool)
        masks = field.crop(whole)
        shape, views = (masks.size(2), masks.size(3)), len(MIRRORS) if len(scan) == 1 else 1
        # On a small grid, labelling the parts takes a fraction of the time and memory.
        grid = _PARTS_SIDE, _PARTS_SIDE
        small, air = torch.zeros(2, len(scan), *grid, dtype=torch.bool)
        roughs = []
        for part, own in zip(scan.split(_BATCH), air.split(_BATCH), strict=True):
            roughs.append(self._rough(slices := field.show(part), self.scout))
            own[:] = aerated(resize(slices, grid).cpu())[:, 0]
        rough = torch.cat(roughs)
        # A close-up marks only what the first pass allows, so slices without lung need none.
        wanted = (rough.flatten(1).amax(1) > 0).nonzero()[:, 0].tolist()
        for start in range(0, len(wanted), _BATCH):
            batch = wanted[start : start + _BATCH]
            maps, frames = self._close_ups(field.show(scan[batch]), rough[batch], views)
            marked = paste(maps, frames, shape).transpose(0, 1) > 0.5
            masks[:, batch] = marked.to(masks.device)
            small[batch] = paste(maps[:, :1], frames, grid)[:, 0].cpu() > 0.5
        if len(scan) >= _DENSE_SLICES:
            small[1:-1] &= widen(small[:-2] | small[2:]) > 0
        small &= ~airless(small, air)
        for lung, kept in zip(masks[0], small & ~strays(small), strict=True):
            lung &= resize(kept[None, None].float(), shape)[0, 0].to(lung.device) > 0
        lungs, lesions = whole
        if field.outside is not None:
            lungs &= ~field.outside.to(lungs.device)
        lesions &= lungs
        drop_domes(masks[0], masks[1], air)
        return lungs, lesions

    def _rough(self, slices: Tensor, side: int) -> Tensor:
        """The logits of lung ``(N, 1, side, side)`` from a look at the whole slices."""
        with evaluating(self.unet):
            logits: Tensor = self.unet(Canvas(side)(slices.to(self.unet.mean.device) + _TIE))
        return logits[:, :1].float()

    def _close_ups(self, slices: Tensor, rough: Tensor, views: int = 1) -> tuple[Tensor, Tensor]:
        """The probabilities on the canvas, and the frame of each slice that they cover."""
        frames, side = lung_frames(rough[:, 0].tanh().clamp(min=0)), self.canvas.size
        with evaluating(self.unet):
            maps = mean_of_views(self.unet, crop(slices.to(rough.device), frames, side), views)
        # Up close, a full stomach can pass for consolidated lung, so the first pass must agree.
        return maps.minimum(crop(widen(rough).sigmoid(), frames, side)), frames
