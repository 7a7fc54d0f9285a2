"""Painting disease, and what is mistaken for it, into annotated slices.

Slices here are densities: 0 is air and 1 is soft tissue. Masks are lungs, then lesions. ``grid``
``(B, S, S, 2)`` says where each pixel lies in the chest, from -1 to 1, with y towards the back.
``share`` is the share of the samples that are painted.
"""

import torch
from torch import Tensor

from covnet.segmentation.training.random_fields import chance, random_blur, smooth_noise, uniform

_OPEN_SHARE = 0.25  # Lungs that fill less of their frame are not consolidated.


def mottled_tissue(slices: Tensor) -> Tensor:
    """Return a random field whose values lie around the density of soft tissue."""
    return 1 + uniform(slices, 0, 0.04) * (smooth_noise(slices, 12) + smooth_noise(slices, 48))


def paint_haze(slices: Tensor, masks: Tensor, grid: Tensor, share: float) -> Tensor:
    """Make lungs denser, most of all at the back, as a shallow breath does. This is no lesion."""
    back = ((grid[:, None, ..., 1] + 0.4) / 1.2).clamp(0, 1) ** 2
    haze = uniform(slices, 0, 0.16) + uniform(slices, 0, 0.2) * back
    haze = haze * (1 + 0.1 * smooth_noise(slices, 8) + 0.25 * smooth_noise(slices, 72))
    return slices + chance(slices, share) * haze * masks[:, :1] * (1 - slices).clamp(0, 1)


def paint_patches(slices: Tensor, masks: Tensor, share: float) -> tuple[Tensor, Tensor]:
    """Add patches of ground glass or consolidation: drawn, or copied from the previous sample."""
    field = torch.lerp(smooth_noise(slices, 7), smooth_noise(slices, 16), uniform(slices, 0.2, 1))
    field += 0.15 * smooth_noise(slices, 40) - uniform(slices, 0.6, 1.6)
    drawn = (field / uniform(slices, 0.04, 0.2)).sigmoid()
    opacity = 0.18 + 0.82 * uniform(slices, 0, 1) ** 2
    opacity = opacity * (1 + 0.2 * smooth_noise(slices, 20) + 0.2 * smooth_noise(slices, 64))
    veiled = slices + opacity.clamp(0, 1) * (1 - slices).clamp(min=0)

    borrow = chance(slices, 0.5)
    borrowed = slices.roll(1, 0).maximum(slices + 0.12 * (1 - slices))
    where = torch.lerp(drawn, random_blur(masks[:, 1:].roll(1, 0), 0.004, 0.008), borrow)
    where = where * masks[:, :1] * chance(slices, share)
    painted = torch.lerp(slices, torch.lerp(veiled, borrowed, borrow), where)
    return painted, _with_lesion(masks, where)


def paint_consolidation(
    slices: Tensor, masks: Tensor, grid: Tensor, share: float
) -> tuple[Tensor, Tensor]:
    """Fill the back, one side or all of the lungs with the density of soft tissue."""
    x, y = grid[:, None].unbind(-1)
    depth = y + uniform(slices, -1, 1) ** 3 * 3 * x + uniform(slices, -0.5, 0.6)
    depth += uniform(slices, 0, 0.15) * smooth_noise(slices, 9) + 5 * chance(slices, 0.35)
    # Half of the fills also hide the darker rim of the pleura, which would give the outline away.
    wide = (4 * random_blur(masks[:, :1], 0.004, 0.008)).clamp(max=1)
    inside = torch.lerp(masks[:, :1], wide, chance(slices, 0.5))
    where = (depth / uniform(slices, 0.005, 0.05)).sigmoid() * chance(slices, share)
    # Filled tips of the lungs look like liver, so they would teach the network to mark the liver.
    framed = ((x.abs() < 1) & (y.abs() < 1)).sum((2, 3), keepdim=True)
    where *= masks[:, :1].sum((2, 3), keepdim=True) > _OPEN_SHARE * framed
    bronchi = (smooth_noise(slices, 56) - 1.4).clamp(0, 0.8) * chance(slices, 0.4)
    fill = uniform(slices, 0.88, 1.03) * mottled_tissue(slices) - bronchi
    fill = torch.where(masks[:, :1] > 0.5, fill, fill.maximum(slices))
    return torch.lerp(slices, fill, where * inside), _with_lesion(masks, where * masks[:, :1])


def paint_dome(slices: Tensor, masks: Tensor, grid: Tensor, share: float) -> tuple[Tensor, Tensor]:
    """Cover lung with a diaphragm, whose edge fades as in a thin or a thick slice."""
    depth = uniform(slices, 0.15, 1.2) - _distance(slices, grid, 0.5)
    opacity = (depth / uniform(slices, 0.01, 0.08)).sigmoid() * chance(slices, share)
    covered = opacity * (4 * random_blur(masks[:, :1], 0.006, 0.008)).clamp(max=1)
    return torch.lerp(slices, mottled_tissue(slices), covered), masks * (opacity < 0.6)


def paint_gas(slices: Tensor, masks: Tensor, grid: Tensor, share: float) -> Tensor:
    """Put a stomach or loops of bowel into the tissue beside the lungs: gas above their content."""
    depth = uniform(slices, 0.1, 0.45) - _distance(slices, grid, 0.4)
    loops = smooth_noise(slices, 20) + uniform(slices, -0.5, 4)
    organ = (torch.minimum(depth, loops / 10) / uniform(slices, 0.004, 0.02)).sigmoid()
    full = ((grid[:, None, ..., 1] - uniform(slices, -0.5, 0.5)) * 100).sigmoid()
    content = 0.97 - uniform(slices, 0, 0.6) * (smooth_noise(slices, 56) + 0.3).clamp(0, 1)
    free = (slices > 0.7).float() * (masks[:, :1] == 0)
    walled = (8 * random_blur(free, 0.008, 0.012) - 7).clamp(0, 1)
    return torch.lerp(slices, full * content, organ * walled * chance(slices, share))


def paint_table(slices: Tensor, masks: Tensor, grid: Tensor, share: float) -> Tensor:
    """Draw the two curved shells of a scanner's table in the air behind the patient."""
    x, y = grid[:, None].unbind(-1)
    height = y + uniform(slices, 0, 0.5) * x**2 - uniform(slices, 0.7, 1.2)
    gap = uniform(slices, 0.03, 0.15)
    shells = (-((((height.abs() - gap) / uniform(slices, 0.008, 0.03)) ** 2).clamp(max=20))).exp()
    table = shells * uniform(slices, 0.4, 1.2) + (height.abs() < gap) * uniform(slices, 0, 0.2)
    seen = (table > 0.05) & (masks[:, :1] == 0) & (chance(slices, share) > 0) & (slices < 0.3)
    return torch.where(seen, table.maximum(slices), slices)


def _distance(slices: Tensor, grid: Tensor, reach: float) -> Tensor:
    """Return the distance from a random centre, bent so that its contours are rounded blobs."""
    centre = torch.cat([uniform(slices, -reach, reach) for _ in "xy"], dim=-1)
    radii = torch.cat([uniform(slices, 0.7, 1.3) for _ in "xy"], dim=-1)
    offsets = ((grid - centre) / radii).square()
    return (offsets[..., 0] + offsets[..., 1]).sqrt()[:, None] + 0.06 * smooth_noise(slices, 6)


def _with_lesion(masks: Tensor, lesion: Tensor) -> Tensor:
    return torch.cat([masks[:, :1], masks[:, 1:].maximum((4 * lesion - 1.5).clamp(0, 1))], dim=1)
