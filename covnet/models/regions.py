"""What a branch sees of a slice. Nothing here makes the CPU wait for a GPU."""

from collections.abc import Mapping

import torch
from torch import Tensor

from covnet.models.specs import BranchSpec

_BOX_MARGIN = 0.04


def view(
    slices: Tensor, masks: Mapping[str, Tensor], spec: BranchSpec, *, blacken: bool
) -> tuple[Tensor, dict[str, Tensor]]:
    """Return a branch's region of (B, 1, S, S) slices, and its masks by their role, on one grid.

    Unless the rest of the slice is to be blackened, the role `region` marks what counts.
    """
    by_role = {role: masks[name] for role, name in spec.masks.items()}
    if spec.region == "slice" or not by_role:
        return slices, by_role
    region = by_role.pop("region") if blacken else by_role["region"]
    if spec.region == "lung_box":
        cropped = crop_to_box(torch.cat([slices, *by_role.values()], 1), region > 0.5).split(1, 1)
        return cropped[0], dict(zip(by_role, cropped[1:], strict=True))
    if spec.region == "outside_lungs":
        # This is a control, so it gets no true mask of lungs or lesions: those show the disease.
        blank = {"region": 1 - region, "lungs": region, "lesion_score": torch.zeros_like(region)}
        return slices * blank["region"], blank
    return slices * region if blacken else slices, by_role


def crop_to_box(layers: Tensor, lungs: Tensor) -> Tensor:
    """Enlarge each slice's `lung_box` bilinearly to the whole of (B, C, S, S) layers."""
    rows, columns = _enlarging(lungs[:, 0].any(2)), _enlarging(lungs[:, 0].any(1))
    with torch.autocast(layers.device.type, enabled=False):
        return (rows[:, None] @ layers.double() @ columns[:, None].mT).float()


def _enlarging(occupied: Tensor) -> Tensor:
    """Return (B, S, S) matrices that stretch the occupied span of each (B, S) axis over all."""
    side = occupied.size(1)
    places = torch.arange(side, device=occupied.device, dtype=torch.float64)
    occupied = occupied | ~occupied.any(1, keepdim=True)
    start = places.where(occupied, side).amin(1, keepdim=True)
    stop = places.where(occupied, 0).amax(1, keepdim=True) + 1
    margin = (_BOX_MARGIN * (stop - start)).round()
    start, stop = (start - margin).clamp(min=0), (stop + margin).clamp(max=side)
    centres = (start + (places + 0.5) * (stop - start) / side - 0.5).clamp(start, stop - 1)
    return (1 - (centres[..., None] - places).abs()).clamp(min=0)
