"""Lung and lesion masks, the built-in segmenter, open-lung slices and lesion share."""

from covnet.segmentation.cautions import Caution
from covnet.segmentation.classical.masks import (
    CLASSICAL_MASKS,
    fuzzy_lungs,
    lung_field,
    threshold_lungs,
)
from covnet.segmentation.classical.open_lungs import OpenLungSVM, has_lungs, is_open, lung_area
from covnet.segmentation.inference.builtin import (
    Unsuitable,
    builtin_masker,
    learned_lung_area,
    unsuitable,
)
from covnet.segmentation.inference.framing import lung_box
from covnet.segmentation.inference.masker import Masker
from covnet.segmentation.inference.one_box import segment
from covnet.segmentation.inference.weights_file import BUILTIN_VERSION
from covnet.segmentation.measuring.density import densities
from covnet.segmentation.measuring.drawing import overlay
from covnet.segmentation.measuring.findings import Findings, examine
from covnet.segmentation.measuring.grading import Involvement, involvement
from covnet.segmentation.training.augmentation import MaskAugmentation
from covnet.segmentation.training.loss import segmentation_loss
from covnet.segmentation.unet import UNet, UNetSpec

__all__ = [
    "BUILTIN_VERSION",
    "CLASSICAL_MASKS",
    "Caution",
    "Findings",
    "Involvement",
    "MaskAugmentation",
    "Masker",
    "OpenLungSVM",
    "UNet",
    "UNetSpec",
    "Unsuitable",
    "builtin_masker",
    "densities",
    "examine",
    "fuzzy_lungs",
    "has_lungs",
    "involvement",
    "is_open",
    "learned_lung_area",
    "lung_area",
    "lung_box",
    "lung_field",
    "overlay",
    "segment",
    "segmentation_loss",
    "threshold_lungs",
    "unsuitable",
]
