"""Lung masks, open-lung slices, the U-Net and lesion share, in plain torch."""

from covnet.segmentation.augmentation import MaskAugmentation
from covnet.segmentation.classical import CLASSICAL_MASKS, fuzzy_lungs, lung_field, threshold_lungs
from covnet.segmentation.clustering import cluster_validity
from covnet.segmentation.drawing import overlay
from covnet.segmentation.grading import Involvement, involvement
from covnet.segmentation.inference import lung_box, segment
from covnet.segmentation.open_lungs import OpenLungSVM, has_lungs, is_open, lung_area
from covnet.segmentation.pretrained import create_timm
from covnet.segmentation.unet import UNet, UNetSpec, segmentation_loss

__all__ = [
    "CLASSICAL_MASKS",
    "Involvement",
    "MaskAugmentation",
    "OpenLungSVM",
    "UNet",
    "UNetSpec",
    "cluster_validity",
    "create_timm",
    "fuzzy_lungs",
    "has_lungs",
    "involvement",
    "is_open",
    "lung_area",
    "lung_box",
    "lung_field",
    "overlay",
    "segment",
    "segmentation_loss",
    "threshold_lungs",
]
