"""Lung and lesion masks, the built-in segmenter, open-lung slices and lesion share."""

from covnet.segmentation.augmentation import MaskAugmentation
from covnet.segmentation.builtin import OTHER_WINDOW, builtin_masker, learned_lung_area, unsuitable
from covnet.segmentation.classical import CLASSICAL_MASKS, fuzzy_lungs, lung_field, threshold_lungs
from covnet.segmentation.density import densities
from covnet.segmentation.drawing import overlay
from covnet.segmentation.fluid import fluid
from covnet.segmentation.grading import Involvement, involvement
from covnet.segmentation.inference import lung_box, segment
from covnet.segmentation.masker import Masker
from covnet.segmentation.open_lungs import OpenLungSVM, has_lungs, is_open, lung_area
from covnet.segmentation.unet import UNet, UNetSpec, segmentation_loss

__all__ = [
    "CLASSICAL_MASKS",
    "OTHER_WINDOW",
    "Involvement",
    "MaskAugmentation",
    "Masker",
    "OpenLungSVM",
    "UNet",
    "UNetSpec",
    "builtin_masker",
    "densities",
    "fluid",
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
