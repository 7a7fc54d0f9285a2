"""Handcrafted image descriptors as batched, differentiable torch operations.

Each is a pure function and a stateless module from grey images ``(B, 1, H, W)`` in [0, 1] to
``(B, D)``. Results are float32, or float64 for float64 images, whatever autocast says.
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

DESCRIPTORS: dict[str, type[nn.Module]] = {
    "daisy": DAISY,
    "hog": HOG,
    "hu": HuMoments,
    "lbp": LBP,
    "nhr": NHr,
    "sfta": SFTA,
    "surf": SURF,
}
"""The built-in modules, under the names by which a recipe asks for them."""


def descriptor_class(name: str) -> type[nn.Module] | None:
    """Return a built-in descriptor, or the torch module in a file of that name in this folder."""
    if name in DESCRIPTORS or name not in (file.name for file in iter_modules(__path__)):
        return DESCRIPTORS.get(name)
    file = import_module(f"{__name__}.{name}")
    own = (m for m in vars(file).values() if getattr(m, "__module__", None) == file.__name__)
    return next((m for m in own if isinstance(m, type) and issubclass(m, nn.Module)), None)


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
    "descriptor_class",
    "hog",
    "hu_moments",
    "lbp",
    "nhr",
    "sfta",
    "surf",
]
