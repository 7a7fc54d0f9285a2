"""Augmentation that moves slices and their masks together."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class MaskAugmentation(nn.Module):
    """Make annotated slices look like those of other patients, framings and scanners.

    Each sample gets its own quarter turn, flip, tilt, zoom and smooth warp, then its own window,
    noise and blur. Room that a zoom leaves is filled with a chest wall and air around it, so that
    slices cropped to the lungs also teach what lies outside them. Some samples get a dome of soft
    tissue over part of their lungs: annotated slices seldom show the diaphragm, which a network
    then takes for a lesion. Randomness comes from torch's global generator alone. In eval mode
    the input is returned as it is.

    Args:
        degrees: The largest tilt, beyond the quarter turn.
        zoom: The least and greatest magnification.
        warp: The typical displacement of the smooth warp, as a share of the side.
        dome: The share of samples that get a dome.
        window: The most that black and white move, as a share of the grey range.
        noise: The greatest standard deviation of the noise.
        blur: The greatest standard deviation of the blur, as a share of the side. Half of the
            samples stay sharp.

    Example:
        >>> slices, masks = MaskAugmentation()(torch.rand(3, 1, 32, 32), torch.ones(3, 2, 32, 32))
        >>> slices.shape, masks.shape
        (torch.Size([3, 1, 32, 32]), torch.Size([3, 2, 32, 32]))
    """

    def __init__(
        self,
        degrees: float = 15.0,
        zoom: tuple[float, float] = (0.65, 1.25),
        warp: float = 0.015,
        dome: float = 0.3,
        window: float = 0.15,
        noise: float = 0.03,
        blur: float = 0.008,
    ) -> None:
        super().__init__()
        self.degrees = degrees
        self.zoom = zoom
        self.warp = warp
        self.dome = dome
        self.window = window
        self.noise = noise
        self.blur = blur

    @torch.no_grad()
    def forward(self, slices: Tensor, masks: Tensor) -> tuple[Tensor, Tensor]:
        """Augment slices ``(B, 1, S, S)`` and their masks ``(B, 2, S, S)``, both in [0, 1]."""
        if not self.training:
            return slices, masks
        # Half precision would misplace the sampling grid by whole pixels.
        with torch.autocast(slices.device.type, enabled=False):
            slices, masks = self._move(slices.float(), masks.float())
            return self._blur(self._rewindow(slices)).clamp(0, 1), masks

    def _move(self, slices: Tensor, masks: Tensor) -> tuple[Tensor, Tensor]:
        angle = _uniform(slices, 0, 4).floor() * math.pi / 2
        angle += _uniform(slices, -1, 1) * math.radians(self.degrees)
        flip = torch.where(_uniform(slices, 0, 1) < 0.5, -1.0, 1.0)
        zoom = _uniform(slices, *self.zoom)
        # A zoomed slice can slide by as much as it is smaller or larger than the canvas.
        slack = (1 / zoom - 1).abs()
        cos, sin = angle.cos() / zoom, angle.sin() / zoom
        rows = [flip * cos, -sin, slack * _uniform(slices, -1, 1)]
        rows += [flip * sin, cos, slack * _uniform(slices, -1, 1)]
        matrix = torch.cat(rows, dim=1).view(-1, 2, 3)
        grid = F.affine_grid(matrix, list(slices.shape), align_corners=False)
        grid += 2 * self.warp * _smooth_noise(slices, channels=2, cells=5).permute(0, 2, 3, 1)

        layers = torch.cat([slices, torch.ones_like(slices), masks], dim=1)
        moved = F.grid_sample(layers, grid, align_corners=False)
        air, tissue = _air_and_tissue(slices)
        radius = grid.abs().pow(3).sum(-1).pow(1 / 3).unsqueeze(1)
        in_body = ((_uniform(slices, 1.15, 1.8) - radius) * 60).sigmoid()
        slices = moved[:, :1] + (1 - moved[:, 1:2]) * torch.lerp(air, tissue, in_body)

        dome = self._dome(slices, grid) * in_body
        return torch.lerp(slices, tissue, dome), moved[:, 2:] * (dome < 0.6)

    def _dome(self, slices: Tensor, grid: Tensor) -> Tensor:
        """The opacity of a rounded blob, whose edge fades as in a thin or a thick slice."""
        centre = torch.cat([_uniform(slices, -0.5, 0.5) for _ in "xy"], dim=-1)
        radii = torch.cat([_uniform(slices, 0.7, 1.3) for _ in "xy"], dim=-1)
        distance = ((grid - centre) / radii).norm(dim=-1).unsqueeze(1)
        distance += 0.06 * _smooth_noise(slices, channels=1, cells=6)
        depth = _uniform(slices, 0.15, 1.2) - distance
        opacity = torch.sigmoid(depth / _uniform(slices, 0.01, 0.08))
        return opacity * (_uniform(slices, 0, 1) < self.dome)

    def _rewindow(self, slices: Tensor) -> Tensor:
        black = self.window * _uniform(slices, -0.7, 1)
        white = 1 + self.window * _uniform(slices, -1, 1)
        gamma = (2 * self.window * _uniform(slices, -1, 1)).exp()
        slices = black + (white - black) * slices.clamp(0, 1) ** gamma
        return slices + self.noise * _uniform(slices, 0, 1) ** 2 * torch.randn_like(slices)

    def _blur(self, slices: Tensor) -> Tensor:
        widest = self.blur * slices.shape[-1]
        radius = math.ceil(2.5 * widest)
        sigma = (widest * _uniform(slices, -1, 1)).clamp(min=1e-3)
        offsets = torch.arange(-radius, radius + 1, device=slices.device)
        kernels = (-0.5 * (offsets / sigma) ** 2).softmax(-1)
        # Samples become channels, so that a grouped convolution gives each its own kernel.
        x = F.pad(slices.transpose(0, 1), (radius,) * 4, mode="replicate")
        x = F.conv2d(x, kernels, groups=len(slices))
        return F.conv2d(x, kernels.transpose(2, 3), groups=len(slices)).transpose(0, 1)


def _uniform(slices: Tensor, low: float, high: float) -> Tensor:
    """One draw per sample, ``(B, 1, 1, 1)``."""
    return low + (high - low) * torch.rand(len(slices), 1, 1, 1, device=slices.device)


def _smooth_noise(slices: Tensor, channels: int, cells: int) -> Tensor:
    coarse = torch.randn(len(slices), channels, cells, cells, device=slices.device)
    return F.interpolate(coarse, slices.shape[-2:], mode="bilinear", align_corners=True)


def _air_and_tissue(slices: Tensor) -> tuple[Tensor, Tensor]:
    """Each slice's own grey of air, and a mottled field around its grey of soft tissue."""
    greys = slices[..., ::4, ::4].flatten(1)
    air, tissue = (greys.quantile(share, dim=1).view(-1, 1, 1, 1) for share in (0.01, 0.85))
    mottle = _smooth_noise(slices, channels=1, cells=12) + _smooth_noise(
        slices, channels=1, cells=48
    )
    return air, tissue + _uniform(slices, 0, 0.03) * mottle
