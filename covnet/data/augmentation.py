"""Random changes to a training batch, drawn anew for each slice."""

from dataclasses import dataclass

import kornia.augmentation as K
from torch import nn

from covnet.errors import CovnetError


@dataclass(frozen=True)
class Augmentation:
    """Batched augmentation, applied on the device. Zero turns a change off.

    Args:
        flip: The chance of a left-right flip.
        rotation: The largest turn, in degrees.
        shift: The largest shift, as a share of the side.
        zoom: The largest change of scale, as a share.
        brightness: The largest shift of the greys, on a scale of 0 to 1.
        contrast: The largest change of contrast, as a share.
    """

    flip: float = 0.5
    rotation: float = 10.0
    shift: float = 0.05
    zoom: float = 0.1
    brightness: float = 0.05
    contrast: float = 0.1

    def __post_init__(self) -> None:
        shares = (self.flip, self.shift, self.zoom, self.brightness, self.contrast)
        if not all(0 <= share <= 1 for share in shares) or self.zoom == 1 or self.rotation < 0:
            raise CovnetError(
                "model.augmentation needs a rotation from 0, and its other values between 0 and 1."
            )

    def build(self) -> nn.Module:
        """Return the module that maps (B, 1, H, W) slices to changed ones."""
        changes: list[nn.Module] = []
        if self.flip:
            changes.append(K.RandomHorizontalFlip(p=self.flip))
        if self.rotation or self.shift or self.zoom:
            shift = (self.shift, self.shift)
            changes.append(K.RandomAffine(self.rotation, shift, _around_one(self.zoom), p=1.0))
        if self.brightness:
            changes.append(K.RandomBrightness(_around_one(self.brightness), p=1.0))
        if self.contrast:
            changes.append(K.RandomContrast(_around_one(self.contrast), p=1.0))
        return nn.Sequential(*changes)


def _around_one(share: float) -> tuple[float, float]:
    return 1 - share, 1 + share
