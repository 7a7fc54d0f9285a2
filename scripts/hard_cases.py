"""Painting the cases that the annotated scans lack: fluid, bullae, dense lobes, domes and ribs.

The conventions are those of `painting`: 0 is air, 1 is soft tissue, and ``grid`` gives each pixel's
place in the chest, from -1 to 1, with y towards the back.

Fluid is marked in the lesion mask and unmarked in the lung mask. So the network learns to report
an opacity that is not lung, and a caller can tell fluid from both lesion and chest wall.
"""

import math

import torch
from torch import Tensor

from covnet.segmentation import MaskAugmentation
from covnet.segmentation.inference.framing import crop, lung_frames
from covnet.segmentation.training import painting
from covnet.segmentation.training.random_fields import chance, random_blur, smooth_noise, uniform

# Lungs that fill less of their frame are tips. Filled, they could not be told from the liver.
_OPEN_SHARE = 0.2


class HardCases(MaskAugmentation):
    """`MaskAugmentation` that also paints the hard cases, and cuts some images out to the lungs."""

    @torch.no_grad()
    def forward(self, slices: Tensor, masks: Tensor) -> tuple[Tensor, Tensor]:
        """Augment slices ``(B, 1, S, S)`` and their masks ``(B, 2, S, S)``, both in [0, 1]."""
        slices, masks = super().forward(slices, masks)
        slices, masks = crop_to_one_lung(slices, masks, 0.05)
        return cut_out_lungs(slices, masks, 0.06)

    def _paint(self, slices: Tensor, masks: Tensor, grid: Tensor) -> tuple[Tensor, Tensor]:
        slices, masks = paint_bullae(slices, masks, grid, 0.1)
        slices = paint_grazed_ribs(slices, masks, 0.1)
        slices, masks = paint_grazed_dome(slices, masks, grid, 0.1)
        slices, masks = painting.paint_patches(slices, masks, 0.25)
        slices = painting.paint_haze(slices, masks, grid, 0.4)
        slices = painting.paint_gas(slices, masks, grid, 0.25)
        slices = painting.paint_table(slices, masks, grid, 0.25)
        # These replace `paint_consolidation`, whose layers at the back can look just like fluid.
        slices, masks = paint_dense_lobe(slices, masks, grid, 0.2)
        return paint_fluid(slices, masks, grid, 0.22)


def paint_fluid(slices: Tensor, masks: Tensor, grid: Tensor, share: float) -> tuple[Tensor, Tensor]:
    """Add a pleural effusion: an even layer at the back, whose surface is flat or a meniscus."""
    x, y = grid[:, None].unbind(-1)
    meniscus = (
        uniform(slices, -0.9, 1.8).clamp(min=0) * (x.abs() - uniform(slices, 0.35, 0.55)) ** 2
    )
    tilt = uniform(slices, -0.2, 0.2) * x + uniform(slices, 0, 0.03) * smooth_noise(slices, 6)
    depth = y + meniscus + tilt - uniform(slices, 0, 0.75)
    where = (depth / uniform(slices, 0.004, 0.015)).sigmoid() * _sides(grid, both=0.5)
    where = where * _is_open(masks, grid) * chance(slices, share)
    fill = uniform(slices, 0.95, 1.01) + 0.006 * smooth_noise(slices, 64)
    painted = _fill(slices, masks, fill, where)
    is_fluid = (where > 0.5).float()
    lungs, lesions = masks.split(1, 1)
    return painted, torch.cat([lungs * (1 - is_fluid), lesions.maximum(lungs * is_fluid)], 1)


def paint_dense_lobe(
    slices: Tensor, masks: Tensor, grid: Tensor, share: float
) -> tuple[Tensor, Tensor]:
    """Consolidate one lung or both: wholly, or up to a border in any direction.

    Unlike fluid, consolidation at the back has an uneven border and air bronchograms.
    """
    x, y = grid[:, None].unbind(-1)
    angle, is_whole = uniform(slices, 0, 2 * math.pi), chance(slices, 0.35)
    at_back = (angle.sin() > 0.6) * (1 - is_whole)
    unevenness = uniform(slices, 0, 0.1) + 0.06 * at_back
    depth = (x.abs() - 0.5) * angle.cos() + y * angle.sin() + uniform(slices, -0.4, 0.3)
    depth += unevenness * smooth_noise(slices, 12) + 5 * is_whole
    where = (depth / uniform(slices, 0.005, 0.04)).sigmoid() * _sides(grid, both=0.3)
    where = where * _is_open(masks, grid) * chance(slices, share)
    # Air bronchograms are thin, winding lines, as the zero crossings of a smooth field are.
    lines = (1 - smooth_noise(slices, 14).abs() / uniform(slices, 0.05, 0.12)).clamp(min=0)
    has_bronchi = chance(slices, 0.4).maximum(at_back * chance(slices, 0.7))
    bronchi = lines * (smooth_noise(slices, 12) - 0.2).clamp(0, 0.8) * has_bronchi
    fill = uniform(slices, 0.95, 1.03) * painting.mottled_tissue(slices) - bronchi * masks[:, :1]
    lungs, lesions = masks.split(1, 1)
    painted = _fill(slices, masks, fill, where)
    return painted, torch.cat([lungs, lesions.maximum(lungs * (where > 0.5))], 1)


def paint_bullae(
    slices: Tensor, masks: Tensor, grid: Tensor, share: float
) -> tuple[Tensor, Tensor]:
    """Replace lung by bare air: in small holes, in large ones, or throughout. It is still lung."""
    holes = torch.lerp(smooth_noise(slices, 5), smooth_noise(slices, 28), chance(slices, 0.3))
    holes = holes + uniform(slices, -0.8, 0.8) + 9 * chance(slices, 0.45)
    where = (holes / 0.03).sigmoid() * _sides(grid, both=0.5) * chance(slices, share)
    lungs, lesions = masks.split(1, 1)
    air = uniform(slices, -0.1, 0.02) + 0.008 * torch.randn_like(slices)
    painted = torch.lerp(slices, air, where * lungs)
    return painted, torch.cat([lungs, lesions * (where < 0.5)], 1)


def paint_grazed_dome(
    slices: Tensor, masks: Tensor, grid: Tensor, share: float
) -> tuple[Tensor, Tensor]:
    """Add the smooth, round haze of a thick slice that cuts partly through the diaphragm."""
    x, y = grid[:, None].unbind(-1)
    centre_x = uniform(slices, 0.15, 0.55) * (1 - 2 * chance(slices, 0.5))
    across = (x - centre_x) / uniform(slices, 0.8, 1.1)
    down = (y - uniform(slices, -0.4, 0.15)) / uniform(slices, 1, 1.4)
    distance = (across**2 + down**2).sqrt() + 0.02 * smooth_noise(slices, 6)
    # The dome is a paraboloid, so the part of the slice's thickness that it fills is one too.
    height = (1 - (distance / uniform(slices, 0.2, 0.55)) ** 2) * uniform(slices, 0.4, 2.5)
    opacity = height.clamp(0, 1) * chance(slices, share)
    painted = _fill(slices, masks, painting.mottled_tissue(slices), opacity)
    return painted, masks * (opacity < 0.6)


def paint_grazed_ribs(slices: Tensor, masks: Tensor, share: float) -> Tensor:
    """Blur stretches of the chest wall into the lung, as a thick slice does at a sloping rib."""
    wall = (2 * random_blur(1 - masks[:, :1], 0.008, 0.02)).clamp(max=1)
    stretches = (2 * smooth_noise(slices, 7) + uniform(slices, -1, 1)).clamp(0, 1)
    opacity = wall * stretches * masks[:, :1] * chance(slices, share)
    return torch.lerp(slices, slices.maximum(uniform(slices, 0.9, 1.2)), opacity)


def crop_to_one_lung(slices: Tensor, masks: Tensor, share: float) -> tuple[Tensor, Tensor]:
    """Stretch the lung in the left or right half of some slices over the whole canvas."""
    side = slices.size(3)
    half = (torch.arange(side) < side // 2) ^ (chance(slices, 0.5) > 0)
    layers = torch.cat([slices, masks], 1)
    cropped = crop(layers, lung_frames((masks[:, :1] * half)[:, 0]), side)
    layers = torch.where(chance(slices, share) > 0, cropped, layers)
    return layers[:, :1], layers[:, 1:]


def cut_out_lungs(slices: Tensor, masks: Tensor, share: float) -> tuple[Tensor, Tensor]:
    """Blacken all that lies outside the lungs of some slices, as many published sets do."""
    lungs = masks[:, :1]
    kept = random_blur(lungs, 0.002, 0.01) > uniform(slices, 0.1, 0.5)
    # Lungs that are white throughout would look like a head once they stand on black.
    lung_area, lesion_area = masks.sum((2, 3), keepdim=True).split(1, 1)
    is_cut = (chance(slices, share) > 0) & (lesion_area < 0.7 * lung_area)
    return slices * (kept | ~is_cut), masks.where(~is_cut, masks.minimum(lungs))


def _sides(grid: Tensor, both: float) -> Tensor:
    """Return 1 on a random side of the chest, or on both sides for that share of the samples."""
    x = grid[:, None, ..., 0]
    return (x * (1 - 2 * chance(x, 0.5)) > 0).float().maximum(chance(x, both))


def _is_open(masks: Tensor, grid: Tensor) -> Tensor:
    framed = (grid.abs() < 1).all(-1).sum((1, 2)).view(-1, 1, 1, 1)
    return masks[:, :1].sum((2, 3), keepdim=True) > _OPEN_SHARE * framed


def _fill(slices: Tensor, masks: Tensor, fill: Tensor, where: Tensor) -> Tensor:
    """Fill the lungs. Half of the samples also lose the dark rim that shows the pleura's place."""
    lungs = masks[:, :1]
    with_rim = (6 * random_blur(lungs, 0.005, 0.008)).clamp(max=1)
    inside = torch.lerp(lungs, with_rim, chance(slices, 0.5))
    fill = torch.where(lungs > 0.5, fill, fill.maximum(slices))
    return torch.lerp(slices, fill, where * inside)
