"""Real slices, and how far each descriptor is from its reference on them."""

from functools import partial

import cv2
import numpy as np
import torch

from covnet.descriptors import HuMoments, daisy, hog, lbp, nhr, sfta
from tests.descriptors import references
from tests.descriptors.images import each

KINDS = ("whole", "masked", "not square", "any float")
# Ours, the reference, whether the difference is relative, and the most it may be.
PAIRS = {
    "hu": (HuMoments(), references.log_hu, False, 1e-4),
    "hog": (hog, references.hog, False, 1e-4),
    "lbp": (lbp, references.lbp, False, 1e-3),
    "daisy": (partial(daisy, step=16), partial(references.daisy, step=16), False, 1e-5),
    "sfta": (sfta, references.sfta, True, 1e-4),
    "nhr": (nhr, references.nhr, True, 1e-4),
}


def read(root, kind, count):
    """Return ``count`` slices ``(1, 1, H, W)``, spread evenly over a dataset under ``root``."""
    folder = "lesions/train/images" if kind == "masked" else "sars-cov-2"
    paths = sorted(path for path in (root / folder).rglob("*") if path.suffix in (".png", ".jpg"))
    slices = []
    for path in paths[:: max(1, len(paths) // count)][:count]:
        image = cv2.imread(str(path), cv2.IMREAD_GRAYSCALE)
        if kind == "masked":
            lungs = next((path.parents[1] / "lungs").glob(f"{path.stem}.*"))
            image = image * (cv2.imread(str(lungs), cv2.IMREAD_GRAYSCALE) > 0)
        if kind == "any float":
            image = image.astype(np.float32)
        if kind != "not square":
            image = cv2.resize(image, (224, 224))
        slices.append(torch.from_numpy(image)[None, None] / 255)
    return slices


def applies(name, kind):
    """LBP's reference takes whole grey levels only."""
    return (name, kind) != ("lbp", "any float")


def largest_difference(name, slices):
    ours, reference, relative, _ = PAIRS[name]
    expected = np.concatenate([each(reference, x).ravel() for x in slices])
    difference = np.abs(torch.cat([ours(x).flatten() for x in slices]).numpy() - expected)
    return (difference / np.maximum(np.abs(expected), 1e-9) if relative else difference).max()
