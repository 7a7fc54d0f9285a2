"""A trained U-Net, with the way in which it is shown a slice."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from covnet.errors import CovnetError
from covnet.imaging import LUNG_WINDOW, Canvas, resize
from covnet.process.tf32 import without_tf32
from covnet.segmentation.inference import one_box
from covnet.segmentation.inference.air import aerated, interior, widen
from covnet.segmentation.inference.field import Field
from covnet.segmentation.inference.framing import crop, lung_frames, paste
from covnet.segmentation.inference.parts import parts_in_chest
from covnet.segmentation.inference.passes import MIRRORS, evaluating, mean_of_views
from covnet.segmentation.unet import UNet

_BATCH = 8
# Halving a slice puts many pixels exactly between two grey levels. Without this offset, rounding
# noise would choose between them, and differently on each device and in an exported graph.
_TIE_BREAK = 4e-6


class Marks(NamedTuple):
    """The masks of one scan, each bool ``(N, H, W)`` on the CPU.

    Attributes:
        lungs: The lungs, with their lesions.
        lesions: The lesions, which lie within the lungs.
        left_out: The opacities in the chest that were not counted as lung.
    """

    lungs: Tensor
    lesions: Tensor
    left_out: Tensor


class Masker(nn.Module):
    """Marks lungs and lesions in slices ``(N, 1, H, W)`` in [0, 1], of any size.

    Each slice passes through the U-Net twice: whole, and then as a close-up of its lungs.

    Args:
        unet: The network.
        canvas: The square on which the U-Net sees the close-up.
        scout: The side of the square on which it first sees the whole slice. None is for a U-Net
            that knows only crops to :func:`lung_box`, which is applied by :func:`segment`.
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
            raise CovnetError(
                "The size of the first pass (`scout`) must be above 0, and the canvas's fit must "
                "be 'stretch'."
            )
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
        device = self.unet.mean.device
        if self.scout is None:
            maps = one_box.boxed_probabilities(self.unet, self.canvas, slices).to(device)
        else:
            with evaluating(self.unet):
                slices = slices.to(device)
                rough_logits = self.unet(_shrunk(slices, self.scout)).float()
                maps, frames = self._close_ups(slices, rough_logits[:, :1])
            maps = paste(maps, frames, (slices.size(2), slices.size(3)))
        return maps.minimum(maps[:, :1]).clamp(0, 1)

    def segment(self, scan: Tensor) -> tuple[Tensor, Tensor]:
        """Return the lungs and lesions of one scan, each bool ``(N, H, W)`` on the scan's device.

        They are those of :meth:`mark`, and so those that `covnet segment` writes.
        """
        lungs, lesions, _ = self.mark(scan)
        return lungs.to(scan.device), lesions.to(scan.device)

    @without_tf32()
    def mark(self, scan: Tensor, field: Field | None = None) -> Marks:
        """Return the masks of one scan, with the opacities that were left out of them.

        Marks that do not belong to the chest in 3D, such as bowel gas or a brain, are dropped, so
        the slices must be in order. A single image is averaged over four mirrored views.

        Args:
            scan: ``(N, 1, H, W)`` in [0, 1].
            field: The scan's field of view, if the caller has found it already.
        """
        # NumPy's zeros cost nothing until they are written, and most of a mask never is.
        masks = torch.from_numpy(np.zeros((3, len(scan), *scan.shape[2:]), np.bool_))
        marks = Marks(*masks)
        if self.scout is None:
            masks[0], masks[1] = one_box.segment(self.unet, self.canvas, scan)
            return marks
        field = field or Field.of(scan)
        in_field = Marks(*field.crop(masks))
        with evaluating(self.unet):
            small_lungs, small_opacities, air = self._mark_slices(scan, field, self.scout, in_field)
        _keep_chest(in_field, small_lungs, small_opacities, air)
        if field.outside is not None:
            masks &= ~field.outside
        return marks

    def _mark_slices(self, scan: Tensor, field: Field, side: int, marks: Marks) -> Tensor:
        """Write each slice's lungs and lesions into `marks`.

        Returns:
            Bool ``(3, N, side, side)``: the lungs, the opacities that the first pass sees within
            or beside them, and the air. Work in 3D is far cheaper on this small grid.
        """
        small = torch.zeros(3, len(scan), side, side, dtype=torch.bool)
        small_lungs, small_opacities, air = small
        shape = marks.lungs.size(1), marks.lungs.size(2)
        views = len(MIRRORS) if len(scan) == 1 else 1
        for start in range(0, len(scan), _BATCH):
            batch = slice(start, start + _BATCH)
            slices = field.show(scan[batch].to(self.unet.mean.device))
            shrunk = _shrunk(slices, side)
            lung_logits, opacity_logits = self.unet(shrunk).float().split(1, 1)
            air[batch], small_opacities[batch] = aerated(shrunk)[:, 0], opacity_logits[:, 0] > 0
            # A close-up marks only what the first pass allows, so slices without lung need none.
            if not (with_lung := (lung_logits.flatten(1).amax(1) > 0).nonzero()[:, 0].tolist()):
                continue
            rows = slice(with_lung[0], with_lung[-1] + 1)
            maps, frames = self._close_ups(slices[rows], lung_logits[rows], views)
            lungs, lesions = _above_half(paste(maps, frames, shape)).unbind(1)
            marks.lungs[batch][rows], marks.lesions[batch][rows] = lungs, lesions & lungs
            small_lungs[batch][rows] = _above_half(paste(maps[:, :1], frames, (side, side)))[:, 0]
        return small

    def _close_ups(
        self, slices: Tensor, lung_logits: Tensor, views: int = 1
    ) -> tuple[Tensor, Tensor]:
        """Return the probabilities on the canvas, and the frame of each slice that they cover."""
        frames, side = lung_frames(lung_logits[:, 0].tanh().clamp(min=0)), self.canvas.size
        maps = mean_of_views(self.unet, crop(slices, frames, side), views)
        # Up close, a full stomach can pass for consolidated lung, so the first pass must agree.
        return maps.minimum(crop(widen(lung_logits).sigmoid(), frames, side)), frames


def _shrunk(slices: Tensor, side: int) -> Tensor:
    """Return whole slices at the size of the first pass."""
    return Canvas(side)(slices + _TIE_BREAK)


def _above_half(probabilities: Tensor) -> Tensor:
    return (probabilities - 0.5).clamp_(min=0).bool().cpu()


def _keep_chest(marks: Marks, small_lungs: Tensor, small_opacities: Tensor, air: Tensor) -> None:
    """Unmark what is not in the chest, and note each opacity there that is not counted as lung."""
    kept_lungs = parts_in_chest(small_lungs, air)
    # The two passes disagree by a pixel along the pleura. An opening removes those slivers.
    left_out = widen(interior(small_opacities & ~kept_lungs))

    def enlarged(mask: Tensor) -> Tensor:
        return resize(mask[None, None].float(), (marks.lungs.size(1), marks.lungs.size(2)))[0, 0]

    for index, (lungs, lesions, opacities) in enumerate(zip(*marks, strict=True)):
        if not kept_lungs[index].any():
            lungs[:] = lesions[:] = False
            continue
        if not torch.equal(kept_lungs[index], small_lungs[index]):
            lungs &= enlarged(kept_lungs[index]) > 0
            lesions &= lungs
        if left_out[index].any():
            opacities[:] = (enlarged(left_out[index]) > 0.5) & ~lungs
