"""What the weights that ship with covnet say about a scan.

Each function takes `weights`, another file that `scripts.train_segmenter` wrote.
"""

from functools import lru_cache
from pathlib import Path

import torch
from torch import Tensor

from covnet.imaging import Canvas
from covnet.segmentation.classical.open_lungs import has_lungs, lung_area
from covnet.segmentation.inference.field import Field
from covnet.segmentation.inference.masker import Masker
from covnet.segmentation.inference.polarity import is_inverted
from covnet.segmentation.inference.views import VIEWS, describe
from covnet.segmentation.inference.weights_file import BUILTIN_WEIGHTS, read_weights
from covnet.segmentation.probes import spread

_BATCH = 8
_PROBED_SLICES = 16
_VOLUME_SLICES = 8
# Shares of the slice. One image may show only the tips of the lungs; a volume must show more.
_MIN_IN_IMAGE = 0.01
_MIN_IN_VOLUME = 0.03
# Refusing a real chest costs more than answering for an odd image, which can still be cautioned.
_MIN_PROBABILITY = 0.2
# A photograph often has a speck that passes for lung, so little lung needs a clear chest.
_LITTLE_LUNG, _MIN_WITH_LITTLE_LUNG = 0.06, 0.6
# Nor is a photograph's large dark area enough.
_MUCH_LUNG, _MIN_WITH_MUCH_LUNG = 0.45, 0.8
# The view of a small image is hard to tell, so it is refused only in a clear case.
_SMALL_SIDE, _MIN_IF_SMALL = 128, 0.02
_BLANK_RANGE = 0.05
_MIN_LUNG_MM, _MIN_LUNG_SHARE = 80, 1 / 3
_NEARLY = 0.9

OTHER_WINDOW = "It does not look like a lung window."
"""The one reason of :func:`unsuitable` under which a scan is still an axial chest CT."""
_NO_LUNGS = "It shows no lungs."
_LUNGS_AT_EDGE = "It shows only a small part of the lungs, as a scan of the abdomen or neck does."
_INVERTED = "It does not look like a chest CT with dark air: its grey levels may be inverted."
_REASONS = {
    "reformat": "It looks like a coronal or sagittal view, not an axial one.",
    "window": OTHER_WINDOW,
    "other": "It does not look like a chest CT.",
}

_shared_weights = lru_cache(maxsize=2)(read_weights)


def builtin_masker(weights: Path = BUILTIN_WEIGHTS) -> Masker:
    """Return a new copy of the built-in segmenter, in eval mode on the CPU."""
    return read_weights(weights).masker


def learned_lung_area(slices: Tensor, weights: Path = BUILTIN_WEIGHTS) -> Tensor:
    """The share ``(N,)`` of each slice ``(N, 1, H, W)`` that is lung, for :func:`is_open`.

    Unlike :func:`lung_area`, it counts consolidated lung. It takes the segmenter's first, small
    pass alone, in float32 on the CPU, so that every machine chooses the same slices.
    """
    if not len(slices):
        return slices.new_zeros(0)
    return _look(Field.of(slices).show(slices), weights)[0].to(slices.device)


def unsuitable(
    slices: Tensor, weights: Path = BUILTIN_WEIGHTS, length: float | None = None
) -> str | None:
    """Say in one sentence why a scan is not an axial chest CT in a lung window; None if it is.

    It looks at no more than 16 evenly spread slices. Passing is no proof.

    Args:
        slices: ``(N, 1, H, W)`` in [0, 1]: one image, or the slices of one volume.
        weights: The segmenter's file.
        length: A volume's millimetres from its first slice to its last, if they are known.
    """
    probes = slices[spread(len(slices), _PROBED_SLICES)]
    if not probes.numel() or probes.max() - probes.min() < _BLANK_RANGE:
        return "It is blank."
    if is_inverted(probes) and _look(1 - probes, weights)[0].max() >= _MIN_IN_IMAGE:
        return _INVERTED
    areas, marked, views = _look(Field.of(slices).show(probes), weights)
    least = _MIN_IN_VOLUME if len(slices) >= _VOLUME_SLICES else _MIN_IN_IMAGE
    # The slices with the most lung show the view best.
    votes = (areas + 1e-6) / (areas + 1e-6).sum()
    view = (votes[:, None] * views).sum(0)
    if view[0] < _least_probability(max(slices.shape[2:]), float(areas.max()), float(marked.max())):
        return _REASONS[VIEWS[1 + int(view[1:].argmax())]]
    if areas.max() < least:
        return _NO_LUNGS
    return _LUNGS_AT_EDGE if len(slices) >= _VOLUME_SLICES and _is_at_edge(areas, length) else None


def _is_at_edge(areas: Tensor, length: float | None) -> bool:
    """Whether the scan ends where its lungs are largest, and holds only a short piece of them."""
    present = areas > areas.max() / 4
    share = float(present.float().mean())
    is_short = share * length < _MIN_LUNG_MM if length else share < _MIN_LUNG_SHARE
    return bool(areas[[0, -1]].max() >= _NEARLY * areas.max()) and is_short and not present.all()


def _least_probability(side: int, area: float, marked: float) -> float:
    if side <= _SMALL_SIDE:
        return _MIN_IF_SMALL
    if marked > _MUCH_LUNG:
        return _MIN_WITH_MUCH_LUNG
    return _MIN_WITH_LITTLE_LUNG if area < _LITTLE_LUNG else _MIN_PROBABILITY


@torch.no_grad()
def _look(slices: Tensor, path: Path) -> tuple[Tensor, Tensor, Tensor]:
    """Each slice's area of aerated and of marked lung, and its probabilities of `VIEWS`."""
    weights = _shared_weights(path)
    canvas = Canvas(weights.masker.scout or weights.masker.canvas.size)
    with torch.autocast("cpu", enabled=False):
        parts = (describe(weights.masker.unet, canvas(part).cpu()) for part in slices.split(_BATCH))
        both, features = map(torch.cat, zip(*parts, strict=True))
        views = weights.views(features).softmax(1)
    areas, marked = both.T
    if max(slices.shape[2:]) < canvas.size:
        # The U-Net can overlook the lungs of a thumbnail, so the classical rule has a say too.
        plain = [float(lung_area(one)) * has_lungs(one) for one in slices.split(1)]
        areas = areas.maximum(torch.tensor(plain))
    return areas, marked, views
