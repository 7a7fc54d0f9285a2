"""Drawing training batches for the built-in segmenter."""

from collections import Counter

import numpy as np
import torch
from torch import Tensor

from covnet.imaging import resize
from covnet.segmentation import MaskAugmentation
from scripts.annotated import Annotated
from scripts.drawings import as_published, draw_clutter, draw_head

SIDE = 224

# Of the samples. The single images come from far more patients than the volumes do.
_IMAGE_SHARE = 0.32
_DRAWING_SHARE = 0.03
_DRAWINGS = 300
_THICK_SHARE = 0.3
_BASE_AREA = 0.7  # of the widest slice's lung area
_SLICES_PER_CHEST = 50


class Sampler:
    """Draws slices so that each patient counts alike, and slices with a lesion count double.

    Slices below the widest part of the lungs count `base_weight` times: there, a full stomach is
    easily taken for consolidation.
    """

    def __init__(
        self, volumes: list[Annotated], images: list[Annotated], seed: int, base_weight: int = 1
    ) -> None:
        self.rng = np.random.default_rng(seed)
        self.scans: list[Tensor] = []
        weights = []
        volumes_of = Counter(volume.name for volume in volumes)
        per_patient = (1 - _IMAGE_SHARE - _DRAWING_SHARE) / len(volumes_of)
        for volume in volumes:
            self.scans.append(_layers(volume))
            weight = 1 + volume.masks[:, 1].flatten(1).any(1).numpy()
            areas = volume.masks[:, 0].sum((1, 2)).numpy()
            below = np.arange(len(areas)) > areas.argmax()
            weight[below & (areas > 0) & (areas < _BASE_AREA * areas.max())] *= base_weight
            weights.append(weight / weight.sum() * per_patient / volumes_of[volume.name])
        for image in images:
            self.scans.append(_layers(image.upright()))
            weights.append(np.array([_IMAGE_SHARE / len(images)]))
        for number in range(_DRAWINGS):
            self.scans.append(torch.zeros(1, 3, SIDE, SIDE))
            draw = draw_clutter if number % 4 else draw_head
            self.scans[-1][0, 0] = torch.from_numpy(draw(self.rng, SIDE))
            weights.append(np.array([_DRAWING_SHARE / _DRAWINGS]))
        self.weights = np.concatenate(weights)
        self.places = [(scan, index) for scan in self.scans for index in range(len(scan))]

    def batch(self, count: int, augmentation: MaskAugmentation) -> tuple[Tensor, Tensor]:
        """Augmented slices ``(count, 1, S, S)`` and their masks ``(count, 2, S, S)``."""
        chosen = self.rng.choice(len(self.places), count, p=self.weights)
        layers = torch.stack([self._slice(*self.places[number]) for number in chosen])
        slices, masks = augmentation(layers[:, :1], layers[:, 1:])
        published = np.stack([as_published(self.rng, image) for image in slices[:, 0].numpy()])
        return torch.from_numpy(published)[:, None], masks

    def _slice(self, scan: Tensor, index: int) -> Tensor:
        """One slice, or a thick one made with its neighbours, in which the diaphragm blurs."""
        if len(scan) == 1 or self.rng.random() >= _THICK_SHARE:
            return scan[index]
        reach = max(len(scan) // _SLICES_PER_CHEST, 1)
        others = scan[index : index + reach + 1][1:] if index + 1 < len(scan) else scan[index:]
        thick = torch.lerp(scan[index], others.mean(0), self.rng.uniform(0.2, 0.45 + 0.04 * reach))
        thick[1:] = (3 * thick[1:] - 1).clamp(0, 1)
        return thick


def _layers(scan: Annotated) -> Tensor:
    """``(N, 3, SIDE, SIDE)``: the slices, their lungs with every lesion, and their lesions."""
    lungs, lesions = scan.masks.any(1, keepdim=True), scan.masks[:, 1:]
    return resize(torch.cat([scan.slices, lungs, lesions], dim=1), (SIDE, SIDE))
