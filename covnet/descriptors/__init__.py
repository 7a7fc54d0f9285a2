"""Handcrafted image descriptors as batched, differentiable torch operations.

Each is a pure function and a stateless module from grey pictures ``(B, 1, H, W)`` in [0, 1] to
``(B, D)``. Results are float32, or float64 for float64 pictures, whatever autocast says.
"""

from torch import nn

from covnet.descriptors.hog import HOG, hog
from covnet.descriptors.hu import HuMoments, hu_moments
from covnet.descriptors.lbp import LBP, lbp

DESCRIPTORS: dict[str, type[nn.Module]] = {"hu": HuMoments, "hog": HOG, "lbp": LBP}

__all__ = ["DESCRIPTORS", "HOG", "LBP", "HuMoments", "hog", "hu_moments", "lbp"]
