"""What a model asks of a dataset."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from covnet.data.intake import Intake
from covnet.models.masks import MaskFinder
from covnet.segmentation import OpenLungSVM

Augment = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
"""Maps (B, 1, S, S) slices and their (B, K, S, S) masks to a random view of both."""


@dataclass(frozen=True, kw_only=True)
class Needs(Intake):
    """A model's intake, with all else that it takes to label and batch a dataset for it.

    Attributes:
        classes: A classifier's classes. None asks for the masks that a U-Net learns from.
        selector: The SVM that chooses slices under `hog_svm`. Reading fits it if it is new.
        masks: Finds the masks that the model's batches carry.
        augment: Changes the training batches.
    """

    classes: tuple[str, ...] | None
    selector: OpenLungSVM | None = None
    masks: MaskFinder | None = None
    augment: Augment | None = None
