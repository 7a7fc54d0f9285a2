"""Training the U-Net."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor, nn

from covnet.data.batches import Batch
from covnet.data.module import SliceData
from covnet.errors import CovnetError
from covnet.models.branch import Extractors
from covnet.segmentation import MaskAugmentation, UNet, UNetSpec, segmentation_loss
from covnet.training.optimizer import Optimization
from covnet.training.task import Task
from covnet.training.trained import Masker


class Segmenter(Task):
    """A U-Net that marks lungs and lesions.

    Args:
        unet: Its architecture.
        augment: Turn, zoom, warp, blur and re-window the training slices at random.
        optimizer: How the weights are trained.
    """

    model: Masker

    def __init__(
        self,
        unet: UNetSpec = UNetSpec(),
        augment: bool = True,
        optimizer: Optimization = Optimization(),
    ) -> None:
        super().__init__(optimizer)
        self.spec = unet
        self.augmentation = MaskAugmentation() if augment else None

    def build(self, data: SliceData, extractors: Extractors) -> Masker:
        """Return a new U-Net, with its pretrained encoder."""
        if not all(item.lungs and item.lesions for item in data.items):
            raise CovnetError(
                "Training a U-Net needs a lung and a lesion mask for every scan. Put them in "
                "lungs/ and lesions/ beside images/, and add --config data/masks.yaml."
            )
        return Masker(UNet(self.spec), data.canvas)

    def losses(self, batch: Batch) -> Tensor:
        """Return each slice's cross-entropy plus Dice loss."""
        slices, masks = batch.slices, batch.masks
        if self.augmentation is not None:
            slices, masks = self.augmentation(slices, masks)
        return segmentation_loss(self.model.unet(slices), masks)

    def validate(self, batch: Batch) -> Tensor:
        """Return each slice's loss, and the numerators and denominators of its two Dice."""
        logits = self.model.unet(batch.slices)
        marked, truth = logits > 0, batch.masks > 0.5
        shared, sizes = (marked & truth).sum((2, 3)), marked.sum((2, 3)) + truth.sum((2, 3))
        return torch.column_stack([segmentation_loss(logits, batch.masks), 2 * shared, sizes])

    def score(self, rows: np.ndarray, values: np.ndarray) -> dict[str, float]:
        """Return Dice over all validation pixels."""
        shared, sizes = values.sum(0).reshape(2, 2)
        lung, lesion = (shared / sizes.clip(min=1)).tolist()
        return {"lung_dice": lung, "lesion_dice": lesion}

    def own_rates(self) -> Iterator[tuple[nn.Module, dict[str, float]]]:
        """Yield a pretrained encoder."""
        if self.spec.encoder is not None and self.spec.pretrained:
            yield self.model.unet.encoder, {"lr": self.optimization.pretrained_lr}
