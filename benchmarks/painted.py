"""Hard cases for the segmenter. They are painted in HU, and share no code with its training."""

from collections.abc import Iterator

import torch
from torch import Tensor

from covnet.imaging import lung_window
from covnet.segmentation import Masker, involvement
from scripts.annotated import Annotated

_MIN_LUNG_SHARE = 0.01  # `segment` refuses an image with less lung.
_SLICES_PER_VOLUME = 24


def painted_chests(masker: Masker, hu: Tensor, lungs: Tensor) -> Iterator[tuple[str, str]]:
    """Yield each case, and the share of its painted voxels that the U-Net marks, before any rule.

    Args:
        masker: The segmenter.
        hu: ``(N, 1, H, W)``, a real chest.
        lungs: Bool ``(N, H, W)``, the lungs to paint into.
    """
    _, rows, columns = torch.meshgrid(*map(torch.arange, lungs.shape), indexing="ij")
    right = lungs & (columns < lungs.size(2) // 2)

    def behind(share: float) -> Tensor:
        return lungs & (rows > rows[lungs].float().quantile(1 - share))

    cases = {
        "Fluid in the back 15 % of the lungs: marked as lesion": (behind(0.15), 10, 1),
        "Fluid in the back 40 %: marked as lesion": (behind(0.4), 10, 1),
        "Bullae throughout one lung: marked as lung": (right, -990, 0),
        "A dense lobe at the front: marked as lesion": (right & ~behind(0.6), 35, 1),
        "A wholly white lung: marked as lesion": (right, 35, 1),
    }
    noise = 12 * torch.randn(hu.shape, generator=torch.Generator().manual_seed(0))
    for name, (where, density, channel) in cases.items():
        slices = lung_window(torch.where(where[:, None], density + noise, hu))
        marked = masker.probabilities(slices)[:, channel] > 0.5
        yield name, f"{100 * marked[where].float().mean():.0f} %"


def healthy_slices(masker: Masker, volumes: list[Annotated]) -> Iterator[tuple[str, str]]:
    """Count the slices without an annotated lesion that are graded above CT-0, each on its own.

    The mean of two neighbouring slices stands for a thick slice, which blurs ribs and diaphragm.
    """
    for name, thickness in (("Healthy slices of `medseg/`", 1), ("… of double thickness", 2)):
        grades = []
        for volume in volumes:
            lungs, lesions = volume.masks.float().mean((2, 3)).unfold(0, thickness, 1).unbind(1)
            starts = ((lungs.amin(1) > _MIN_LUNG_SHARE) & (lesions.amax(1) == 0)).nonzero()[:, 0]
            for start in starts[:: 1 + len(starts) // _SLICES_PER_VOLUME]:
                masks = masker.segment(volume.slices[start : start + thickness].mean(0, True))
                grades.append(involvement(*masks).grade if masks[0].any() else "CT-0")
        yield f"{name}: above CT-0", f"{len(grades) - grades.count('CT-0')} of {len(grades)}"
