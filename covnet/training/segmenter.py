"""Training the U-Net."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor, nn

from covnet.data.batches import Batch
from covnet.data.intake import Intake
from covnet.errors import CovnetError
from covnet.imaging import Canvas
from covnet.models.weights import is_covnets, load_all, read_state, unet_state
from covnet.segmentation import MaskAugmentation, Masker, UNet, UNetSpec, segmentation_loss
from covnet.training.optimizer import Optimization
from covnet.training.task import Task


class Segmenter(Task):
    """A U-Net that marks lungs and lesions.

    Args:
        unet: Its architecture.
        augment: Turn, zoom, warp, blur and re-window the training slices at random.
        optimizer: How the weights are trained.
        compile: Run the U-Net through `torch.compile`.
        intake: Its canvas and its window of Hounsfield units.
        start: A trained model to go on with, in place of a new one.
    """

    model: Masker
    kind = Masker
    metrics = ("lung_dice", "lesion_dice")
    setting_classes: ClassVar = {"optimizer": Optimization}

    def __init__(
        self,
        unet: UNetSpec = UNetSpec(),
        augment: bool = True,
        optimizer: Optimization = Optimization(),
        *,
        compile: bool = False,
        intake: Intake = Intake(),
        start: Masker | None = None,
    ) -> None:
        side = intake.canvas.size
        model = start or Masker(_new_unet(unet), Canvas(side), side, intake.hu_window)
        # The first pass sees a whole slice, so even without augmentation the framing must vary.
        plain = None if model.scout is None else MaskAugmentation.framing_only()
        is_pretrained = unet.encoder is not None and (unet.pretrained or bool(unet.weights))
        super().__init__(
            model,
            MaskAugmentation() if augment else plain,
            ["encoder"] * is_pretrained,
            augment=augment,
            optimizer=optimizer,
            compile=compile,
        )

    @classmethod
    def from_model(cls, model: Masker, **settings: Any) -> Self:
        """Return a task that goes on with a trained model."""
        return cls(start=model, **settings)

    def _truth(self, batch: Batch) -> Tensor:
        if len(batch.masks) < 2:
            raise CovnetError(NEEDS_MASKS)
        return torch.cat([batch.masks["lungs"], batch.masks["lesions"]], 1)

    def losses(self, batch: Batch) -> Tensor:
        """Return each slice's cross-entropy plus Dice loss."""
        return segmentation_loss(self.model.unet(batch.slices), self._truth(batch))

    def assess(self, batch: Batch) -> tuple[Tensor, ...]:
        """Return each slice's loss, and the numerators and denominators of its two Dice."""
        logits, masks = self.model.unet(batch.slices), self._truth(batch)
        marked, truth = logits > 0, masks > 0.5
        shared, sizes = (marked & truth).sum((2, 3)), marked.sum((2, 3)) + truth.sum((2, 3))
        return segmentation_loss(logits, masks), 2 * shared, sizes

    def predict_step(self, batch: Batch, batch_idx: int) -> Tensor:
        """Return the (B, 2, S, S) probabilities of lung and lesion."""
        logits: Tensor = self.model.unet(batch.slices)
        return logits.float().sigmoid()

    def score(self, rows: np.ndarray, *values: np.ndarray) -> dict[str, float]:
        """Return Dice over all pixels."""
        shared, sizes = (by_slice.sum(0) for by_slice in values)
        return dict(zip(self.metrics, (shared / sizes.clip(min=1)).tolist(), strict=True))

    def compile_model(self) -> None:
        """Compile the U-Net."""
        self.model.unet.compile()

    def special_rates(self) -> Iterator[tuple[nn.Module, dict[str, float]]]:
        """Yield a pretrained encoder."""
        if self.pretrained_parts and self.model.unet.spec.encoder is not None:
            yield self.model.unet.encoder, {"lr": self.optimization.pretrained_lr}


NEEDS_MASKS = (
    "Training a U-Net needs a lung and a lesion mask for every scan. Put them in lungs/ and "
    "lesions/ beside images/, and add --config data/masks.yaml."
)


def _new_unet(spec: UNetSpec) -> UNet:
    """Build a U-Net. Its `weights` are a timm encoder's, or else those of a whole U-Net."""
    if spec.weights is None:
        return UNet(spec)
    is_run = is_covnets(spec.weights)
    if spec.encoder is not None and not is_run:
        return UNet(replace(spec, pretrained=True))
    unet = UNet(replace(spec, pretrained=False))
    load_all(unet, (unet_state if is_run else read_state)(spec.weights), spec.weights, "the U-Net")
    return unet
