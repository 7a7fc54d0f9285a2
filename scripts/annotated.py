"""The annotated scans that the built-in segmenter is trained and tested on."""

from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from covnet.imaging import natural_key, read_mask, read_scan

TEST_PATIENTS = ("patient_1", "patient_4", "patient_7")


@dataclass(frozen=True)
class Annotated:
    """A volume or a single image with its masks.

    Attributes:
        name: The patient of a volume, or the file name of an image.
        slices: ``(N, 1, H, W)`` in [0, 1].
        masks: Bool ``(N, 2, H, W)``: lungs, then lesions.
        is_test: Whether the held-out stage leaves it out.
    """

    name: str
    slices: Tensor
    masks: Tensor
    is_test: bool

    def upright(self) -> "Annotated":
        """An image of `lesions/` turned off its side, without the spare rim of its lung mask."""
        slices, masks = self.slices.transpose(2, 3), self.masks.transpose(2, 3).clone()
        masks[:, 0] = F.max_pool2d((~masks[:, 0]).float(), 3, stride=1, padding=1) == 0
        return Annotated(self.name, slices, masks, self.is_test)


def read_volumes(data: Path) -> list[Annotated]:
    """The nine volumes of `medseg/`."""
    root = data / "medseg"
    volumes = []
    for file in sorted((root / "images").glob("*/*.nii.gz")):
        patient = file.parent.name
        masks = [root / kind / patient / file.name for kind in ("lungs", "lesions")]
        volumes.append(_read(patient, file, masks, patient in TEST_PATIENTS))
    return volumes


def read_images(data: Path) -> list[Annotated]:
    """The 98 slices of `lesions/`, on their side as they are published."""
    images = []
    for split in ("train", "test"):
        root = data / "lesions" / split
        for file in sorted((root / "images").iterdir(), key=lambda path: natural_key(path.name)):
            masks = [next((root / kind).glob(f"{file.stem}.*")) for kind in ("lungs", "lesions")]
            images.append(_read(file.name, file, masks, split == "test"))
    return images


def _read(name: str, file: Path, masks: list[Path], is_test: bool) -> Annotated:
    stacked = torch.stack([read_mask(mask) > 0 for mask in masks], dim=1)
    return Annotated(name, read_scan(file).slices, stacked, is_test)
