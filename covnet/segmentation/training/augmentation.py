"""Augmentation that moves slices and their masks together."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from covnet.segmentation.inference.framing import lung_frames
from covnet.segmentation.training import painting
from covnet.segmentation.training.random_fields import chance, random_blur, smooth_noise, uniform

# Lungs whose frame covers this much of a slice were cropped out of their body.
_CROPPED = 0.8


class MaskAugmentation(nn.Module):
    """Make annotated slices look like those of other patients, framings and scanners.

    Each sample gets its own framing, turn, flip, stretch and smooth warp. Some get painted lesions,
    hazy lungs, bowel gas or a table. Then each gets its own window, noise and sharpness. Around a
    slice that was cropped to its lungs, a chest wall and air are drawn. Randomness comes from
    torch's global generator alone. In eval mode the input is returned as it is.

    Args:
        size: The side of the results. By default it is that of the input.
        close_up: The share of samples that are framed on their own lungs before the zoom.
        turn: The share of samples that get a random number of quarter turns.
        degrees: The largest tilt, beyond those turns.
        zoom: The least and greatest magnification.
        warp: The typical displacement of the smooth warp, as a share of the side.
        dome: The share of samples whose lungs are partly covered by a drawn diaphragm. Slices
            that were chosen for annotation seldom show one, and it is then taken for a lesion.
        paint: Scales how often everything else is painted. 0 paints nothing.
        window: How far the grey levels of air and tissue move, as a share of the grey range.
        noise: The greatest standard deviation of the noise.
        blur: The greatest standard deviation of the blur, as a share of the side. Half of the
            samples are sharpened instead.

    Example:
        >>> slices, masks = MaskAugmentation()(torch.rand(3, 1, 32, 32), torch.ones(3, 2, 32, 32))
        >>> slices.shape, masks.shape
        (torch.Size([3, 1, 32, 32]), torch.Size([3, 2, 32, 32]))
    """

    def __init__(
        self,
        *,
        size: int | None = None,
        close_up: float = 0.0,
        turn: float = 1.0,
        degrees: float = 15.0,
        zoom: tuple[float, float] = (0.65, 1.25),
        warp: float = 0.015,
        dome: float = 0.3,
        paint: float = 1.0,
        window: float = 0.2,
        noise: float = 0.07,
        blur: float = 0.008,
    ) -> None:
        super().__init__()
        self.size = size
        self.close_up = close_up
        self.turn = turn
        self.degrees = degrees
        self.zoom = zoom
        self.warp = warp
        self.dome = dome
        self.paint = paint
        self.window = window
        self.noise = noise
        self.blur = blur

    @classmethod
    def framing_only(cls) -> "MaskAugmentation":
        """Return the least that `Masker` needs: zoom, stretch and flip, with a body around a crop.

        `Masker` first looks for the lungs in a whole slice, so its U-Net must have seen some.
        """
        return cls(turn=0, degrees=0, warp=0, dome=0, paint=0, window=0, noise=0, blur=0)

    @torch.no_grad()
    def forward(self, slices: Tensor, masks: Tensor) -> tuple[Tensor, Tensor]:
        """Augment slices ``(B, 1, S, S)`` and their masks ``(B, 2, S, S)``, both in [0, 1]."""
        if not self.training:
            return slices, masks
        # Half precision would misplace the sampling grid by whole pixels.
        with torch.autocast(slices.device.type, enabled=False):
            air, tissue = _air_and_tissue(slices.float())
            densities, masks, grid = self._move((slices - air) / (tissue - air), masks.float())
            densities, masks = self._paint(densities, masks, grid)
            return self._rewindow(self._rescan(densities), air, tissue).clamp(0, 1), masks

    def _move(self, slices: Tensor, masks: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the moved slices and masks, and each pixel's place in the frame of its lungs."""
        from kornia.geometry.transform import remap

        frames = lung_frames(masks[:, 0])[:, None, None]
        centre, half = frames[..., :2], frames[..., 2:]
        is_close = chance(slices, self.close_up)
        grid = self._grid(slices) * (1 + is_close * (half - 1)) + is_close * centre
        layers = torch.cat([slices, torch.ones_like(slices), masks], dim=1)
        # One grid holds every movement, since each further resampling would blur the slices.
        x, y = grid.unbind(-1)
        moved = remap(layers, x, y, align_corners=False, normalized_coordinates=True)

        # The drawn body is a superellipse: a shape between a circle and a square.
        cubes = grid.abs().pow(3)
        radius = (cubes[..., 0] + cubes[..., 1]).pow(1 / 3).unsqueeze(1)
        in_body = ((uniform(slices, 1.15, 1.8) - radius) * 60).clamp(-20, 20).sigmoid()
        cropped = (half.prod(-1, keepdim=True) > _CROPPED) & (masks[:, :1].amax((2, 3), True) > 0)
        margin = chance(slices, 0.3) * uniform(slices, -1.5, 1.5)  # Black or white padding.
        around = torch.where(cropped, in_body * painting.mottled_tissue(in_body), margin)
        return moved[:, :1] + (1 - moved[:, 1:2]) * around, moved[:, 2:], (grid - centre) / half

    def _grid(self, slices: Tensor) -> Tensor:
        angle = uniform(slices, 0, 4).floor() * math.pi / 2 * chance(slices, self.turn)
        angle += uniform(slices, -1, 1) * uniform(slices, 0, 1) * math.radians(self.degrees)
        zoom, stretch = uniform(slices, *self.zoom), uniform(slices, -0.12, 0.12).exp()
        across, down = (1 - 2 * chance(slices, 0.5)) * stretch / zoom, 1 / (stretch * zoom)
        # A zoomed slice can slide by as much as it is smaller or larger than the canvas.
        slack = (1 / zoom - 1).abs()
        rows = [across * angle.cos(), -down * angle.sin(), slack * uniform(slices, -1, 1)]
        rows += [across * angle.sin(), down * angle.cos(), slack * uniform(slices, -1, 1)]
        side = self.size or slices.shape[-1]
        matrix = torch.cat(rows, dim=1).view(-1, 2, 3)
        grid = F.affine_grid(matrix, [len(slices), 1, side, side], align_corners=False)
        bend = smooth_noise(grid.permute(0, 3, 1, 2), 5, channels=2)
        return grid + 2 * self.warp * bend.permute(0, 2, 3, 1)

    def _paint(self, slices: Tensor, masks: Tensor, grid: Tensor) -> tuple[Tensor, Tensor]:
        slices, masks = painting.paint_patches(slices, masks, 0.25 * self.paint)
        slices = painting.paint_haze(slices, masks, grid, 0.4 * self.paint)
        slices = painting.paint_gas(slices, masks, grid, 0.25 * self.paint)
        slices = painting.paint_table(slices, masks, grid, 0.25 * self.paint)
        slices, masks = painting.paint_consolidation(slices, masks, grid, 0.1 * self.paint)
        return painting.paint_dome(slices, masks, grid, self.dome) if self.dome else (slices, masks)

    def _rescan(self, slices: Tensor) -> Tensor:
        """Add the double edges of motion and noise, then blur or sharpen as kernels do."""
        shift = max(slices.shape[-1] // 64, 1)
        ghost = torch.lerp(slices.roll(shift, 2), slices.roll(shift, 3), chance(slices, 0.5))
        moving = chance(slices, 0.12 * self.paint) * smooth_noise(slices, 3).clamp(0, 0.4)
        slices = torch.lerp(slices, ghost, moving)
        coarse = 1.5 * smooth_noise(slices, slices.shape[-1] * 5 // 8)
        grain = torch.lerp(torch.randn_like(slices), coarse, chance(slices, 0.4))
        slices = slices + self.noise * uniform(slices, 0, 1) ** 2 * grain
        soften = torch.where(chance(slices, 0.5) > 0, 1, -uniform(slices, 0, 2))
        return torch.lerp(slices, random_blur(slices, 0, self.blur), soften)

    def _rewindow(self, slices: Tensor, air: Tensor, tissue: Tensor) -> Tensor:
        # Some scanners pad their field of view with air, and others with black.
        slices = slices.maximum(-9 * chance(slices, 0.6) - 0.05)
        gamma = (1.5 * self.window * uniform(slices, -1, 1)).exp()
        slices = slices.sign() * slices.abs() ** gamma
        air = air + self.window * (uniform(slices, -0.4, 1.6) - 4 * air.clamp(max=0.4))
        tissue = tissue + self.window * uniform(slices, -1.1, 0.75)
        # Images that were scaled from their darkest to their brightest value are dim.
        gain = 1 - chance(slices, 0.12) * (self.window * uniform(slices, 0.5, 2.8)).clamp(max=0.8)
        return gain * (air + (tissue - air).clamp(min=0.2) * slices)


def _air_and_tissue(slices: Tensor) -> tuple[Tensor, Tensor]:
    """Return each slice's grey levels of air and of soft tissue, ignoring black padding."""
    levels = slices[..., ::4, ::4].flatten(1)
    air = levels.where(levels > 0.01, torch.nan).nanquantile(0.04, dim=1).nan_to_num()
    bright = levels > (air + 0.6 * (levels.amax(1) - air))[:, None]
    tissue = levels.where(bright, torch.nan).nanquantile(0.5, dim=1).nan_to_num()
    return air.view(-1, 1, 1, 1), tissue.maximum(air + 0.1).view(-1, 1, 1, 1)
