"""Handcrafted image descriptors as batched, differentiable torch operations.

Each is a pure function and a stateless module from grey images ``(B, 1, H, W)`` in [0, 1] to
``(B, D)``. Results are float32, or float64 for float64 images, whatever autocast says.
"""

from torch import nn

from covnet.descriptors.daisy import DAISY, daisy
from covnet.descriptors.first_order import FirstOrder, first_order
from covnet.descriptors.glcm import GLCM, glcm
from covnet.descriptors.hog import HOG, hog
from covnet.descriptors.hu import HuMoments, hu_moments
from covnet.descriptors.lbp import LBP, lbp
from covnet.descriptors.nhr import NHr, nhr
from covnet.descriptors.sfta import SFTA, sfta
from covnet.descriptors.surf import SURF, surf
from covnet.descriptors.texture import Texture, texture

DESCRIPTORS: dict[str, type[nn.Module]] = {
    "daisy": DAISY,
    "first_order": FirstOrder,
    "glcm": GLCM,
    "hog": HOG,
    "hu": HuMoments,
    "lbp": LBP,
    "nhr": NHr,
    "sfta": SFTA,
    "surf": SURF,
    "texture": Texture,
}
"""The built-in modules, under the names by which a recipe asks for them."""

__all__ = [
    "DAISY",
    "DESCRIPTORS",
    "GLCM",
    "HOG",
    "LBP",
    "SFTA",
    "SURF",
    "FirstOrder",
    "HuMoments",
    "NHr",
    "Texture",
    "daisy",
    "first_order",
    "glcm",
    "hog",
    "hu_moments",
    "lbp",
    "nhr",
    "sfta",
    "surf",
    "texture",
]
