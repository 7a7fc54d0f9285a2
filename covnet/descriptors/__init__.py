"""Handcrafted image descriptors as batched, differentiable torch operations.

Each is a pure function and a stateless module from grey pictures ``(B, 1, H, W)`` in [0, 1] to
``(B, D)``. Results are float32, or float64 for float64 pictures, whatever autocast says.
"""

from importlib import import_module
from pkgutil import iter_modules

from torch import nn

from covnet.descriptors.daisy import DAISY, daisy
from covnet.descriptors.hog import HOG, hog
from covnet.descriptors.hu import HuMoments, hu_moments
from covnet.descriptors.lbp import LBP, lbp
from covnet.descriptors.nhr import NHr, nhr
from covnet.descriptors.sfta import SFTA, sfta
from covnet.descriptors.surf import SURF, surf

_FILES = {file.name: import_module(f"{__name__}.{file.name}") for file in iter_modules(__path__)}
DESCRIPTORS: dict[str, type[nn.Module]] = {
    name: member
    for name, file in _FILES.items()
    for member in nn.Module.__subclasses__()
    if member.__module__ == file.__name__
}
"""Each file's torch module, under the file's name, which is how a recipe asks for it."""

__all__ = [
    "DAISY",
    "DESCRIPTORS",
    "HOG",
    "LBP",
    "SFTA",
    "SURF",
    "HuMoments",
    "NHr",
    "daisy",
    "hog",
    "hu_moments",
    "lbp",
    "nhr",
    "sfta",
    "surf",
]
