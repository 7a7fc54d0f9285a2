"""Random changes to a training batch, drawn anew for each slice."""

from dataclasses import asdict, dataclass

import numpy as np
import torch
from torch import Tensor, nn

from covnet.errors import CovnetError


@dataclass(frozen=True)
class Augmentation:
    """Batched augmentation, applied by the loader. Zero turns a change off.

    Args:
        flip: The chance of a left-right flip.
        vertical_flip: The chance of an upside-down flip.
        rotation: The largest turn either way in degrees, or the least and the largest.
        shift: The largest shift, as a share of the side.
        zoom: The largest change of scale, as a share.
        brightness: The largest shift of the grey levels, on a scale of 0 to 1.
        contrast: The largest change of contrast, as a share.
        shear: The largest shear, in degrees.
        perspective: The largest move of a corner, as a share of half the side.
        auto: The chance that a batch gets a pair of AutoAugment's ImageNet operations.
        chance: The chance of each change that has none of its own.
    """

    flip: float = 0.5
    vertical_flip: float = 0.0
    rotation: float | tuple[float, float] = 10.0
    shift: float = 0.05
    zoom: float = 0.1
    brightness: float = 0.05
    contrast: float = 0.1
    shear: float = 0.0
    perspective: float = 0.0
    auto: float = 0.0
    chance: float = 1.0

    def __post_init__(self) -> None:
        # Every setting but the two angles lies between 0 and 1.
        shares = [v for k, v in asdict(self).items() if k not in ("rotation", "shear")]
        backwards = any(np.diff([0, *np.ravel(self.rotation)]) < 0)
        if not all(0 <= s <= 1 for s in shares) or self.zoom == 1 or self.shear < 0 or backwards:
            raise CovnetError(
                "model.augmentation needs angles of 0 or more, and other values between 0 and 1."
            )

    def build(self) -> nn.Module:
        """Return the module that changes (B, 1, H, W) slices, and moves their masks with them."""
        import kornia.augmentation as K  # Checking settings should not wait for it.

        # The moves apply to the slice and its masks, and the tones to the slice alone.
        moves: list[nn.Module] = []
        if self.flip:
            moves.append(K.RandomHorizontalFlip(p=self.flip))
        if self.vertical_flip:
            moves.append(K.RandomVerticalFlip(p=self.vertical_flip))
        if self.rotation or self.shift or self.zoom or self.shear:
            affine = ((self.shift, self.shift), _around_one(self.zoom), self.shear or None)
            moves.append(K.RandomAffine(self.rotation, *affine, p=self.chance))
        if self.perspective:
            moves.append(K.RandomPerspective(self.perspective, p=self.chance))
        tones: list[nn.Module] = []
        if self.brightness:
            tones.append(K.RandomBrightness(_around_one(self.brightness), p=self.chance))
        if self.contrast:
            tones.append(K.RandomContrast(_around_one(self.contrast), p=self.chance))
        return _Augmenter(nn.Sequential(*moves), nn.Sequential(*tones), self.auto)


class _Augmenter(nn.Module):
    def __init__(self, moves: nn.Module, tones: nn.Module, auto: float) -> None:
        super().__init__()
        from kornia.augmentation.auto import AutoAugment

        self.moves, self.tones, self.auto = moves, tones, auto
        self.policy = AutoAugment("imagenet") if auto else None

    def forward(self, slices: Tensor, masks: Tensor) -> tuple[Tensor, Tensor]:
        from kornia.geometry.transform import warp_perspective

        moved = self.moves(torch.cat([slices, masks], 1))
        slices, masks = self.tones(moved[:, :1]), moved[:, 1:]
        if self.policy is not None and torch.rand(()) < self.auto:
            # Some of its operations need three channels.
            slices = self.policy(slices.clamp(0, 1).repeat(1, 3, 1, 1)).mean(1, keepdim=True)
            if masks.numel() and (matrix := self.policy.transform_matrix) is not None:
                masks = warp_perspective(masks, matrix, (masks.size(2), masks.size(3)))
        return slices, masks


def _around_one(share: float) -> tuple[float, float]:
    return 1 - share, 1 + share
