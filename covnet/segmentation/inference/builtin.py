"""What the weights that ship with covnet say about a scan.

Each function takes `weights`, another file that `scripts.train_segmenter` wrote.
"""

from collections.abc import Sequence
from enum import StrEnum
from functools import cached_property, lru_cache
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from covnet.imaging import Canvas
from covnet.segmentation.classical.open_lungs import has_lungs, is_open, lung_area
from covnet.segmentation.inference.field import Field
from covnet.segmentation.inference.masker import Masker
from covnet.segmentation.inference.polarity import is_cut_out, is_inverted
from covnet.segmentation.inference.views import VIEWS, describe
from covnet.segmentation.inference.weights_file import BUILTIN_WEIGHTS, read_weights
from covnet.segmentation.probes import spread

_BATCH = 8
_PROBED_SLICES = 16
_VOLUME_SLICES = 8  # A scan with fewer slices is judged as a single image is.
# The least share of a slice that must be lung. One image may show only the tips of the lungs.
_MIN_IN_IMAGE = 0.01
_MIN_IN_VOLUME = 0.03
# The least probability that a scan is an axial chest. It is low, because refusing a real chest
# costs more than answering for an odd image, which can still get a caution.
_MIN_PROBABILITY = 0.2
# A photograph often has a speck that passes for lung, so little lung needs a higher probability.
_LITTLE_LUNG, _MIN_WITH_LITTLE_LUNG = 0.06, 0.6
# So does very much lung, since a photograph can have a large dark area.
_MUCH_LUNG, _MIN_WITH_MUCH_LUNG = 0.45, 0.8
# The view of a small image is hard to tell, so it is refused only in a clear case.
_SMALL_SIDE, _MIN_IF_SMALL = 128, 0.02
_BLANK_RANGE = 0.05
_MIN_LUNG_MM = 80  # A scan of the abdomen or the neck holds a shorter piece of the lungs.


class Unsuitable(StrEnum):
    """Why :func:`unsuitable` refuses a scan. Its value is the sentence that users read.

    Under `OTHER_WINDOW` alone, the scan is still an axial chest CT.
    """

    BLANK = "It is blank."
    INVERTED = (
        "It does not look like a whole chest CT with dark air: its grey levels may be inverted, "
        "or it may be cropped to one lung."
    )
    CUT_OUT = "It does not look like a whole chest CT: it seems cut out, to show only the lungs."
    REFORMAT = "It looks like a coronal or sagittal view, not an axial one."
    OTHER_WINDOW = "It does not look like a lung window."
    NOT_CHEST = "It does not look like a chest CT."
    NO_LUNGS = "It shows no lungs."
    LUNGS_AT_END = "It shows only a small part of the lungs, as a scan of the abdomen or neck does."


_WRONG_VIEWS = {
    "reformat": Unsuitable.REFORMAT,
    "window": Unsuitable.OTHER_WINDOW,
    "other": Unsuitable.NOT_CHEST,
}
_shared_weights = lru_cache(maxsize=2)(read_weights)


class _FirstPass(NamedTuple):
    """What the segmenter's first pass says about each of some slices.

    Attributes:
        aerated_areas: ``(N,)``, the share of the slice that is lung, as far as it holds air.
        marked_areas: ``(N,)``, the share that is lung, with or without air.
        views: ``(N, 4)``, the probabilities of `VIEWS`.
    """

    aerated_areas: Tensor
    marked_areas: Tensor
    views: Tensor

    @property
    def view(self) -> Tensor:
        """The probabilities of `VIEWS` for the scan. Slices with more lung show the view better."""
        votes = (self.aerated_areas + 1e-6) / (self.aerated_areas + 1e-6).sum()
        return (votes[:, None] * self.views).sum(0)


def builtin_masker(weights: Path = BUILTIN_WEIGHTS) -> Masker:
    """Return a new copy of the built-in segmenter, in eval mode on the CPU."""
    return read_weights(weights).masker


def learned_lung_area(slices: Tensor, weights: Path = BUILTIN_WEIGHTS) -> Tensor:
    """Return the share ``(N,)`` of each slice of a scan that is lung, for :func:`is_open`.

    Unlike :func:`lung_area`, it counts consolidated lung. A slice without any air counts if open
    slices join it to aerated lung, which is not so for a brain. It takes the segmenter's first,
    small pass alone, in float32 on the CPU, so that every machine chooses the same slices.

    Args:
        slices: ``(N, 1, H, W)`` in [0, 1], in order.
        weights: The segmenter's file.
    """
    return Survey(slices, weights).lung_areas()


def unsuitable(
    slices: Tensor, weights: Path = BUILTIN_WEIGHTS, length: float | None = None
) -> Unsuitable | None:
    """Say in one sentence why a scan is not an axial chest CT in a lung window; None if it is.

    It looks at no more than 16 evenly spread slices. Passing is no proof.

    Args:
        slices: ``(N, 1, H, W)`` in [0, 1]: one image, or the slices of one volume.
        weights: The segmenter's file.
        length: A volume's millimetres from its first slice to its last, if they are known.
    """
    return Survey(slices, weights).unsuitable(length)


class Survey:
    """Answers both questions above for one scan, and passes no slice through the U-Net twice."""

    def __init__(self, slices: Tensor, weights: Path) -> None:
        self.slices, self.weights = slices, weights
        self._seen: dict[int, tuple[Tensor, ...]] = {}

    @cached_property
    def field(self) -> Field:
        """The scan's field of view."""
        return Field.of(self.slices)

    def lung_areas(self) -> Tensor:
        """Return what :func:`learned_lung_area` does."""
        if not len(self.slices):
            return self.slices.new_zeros(0)
        aerated, marked, _ = self._look_at(range(len(self.slices)))
        is_wide = is_open(marked)
        stretches = (~is_wide).cumsum(0)  # Neighbouring wide slices share a number.
        is_lung = is_wide & torch.isin(stretches, stretches[is_wide & (aerated >= marked)])
        return marked.where(is_lung, aerated).maximum(aerated).to(self.slices.device)

    def unsuitable(self, length: float | None) -> Unsuitable | None:
        """Return what :func:`unsuitable` does."""
        indices = spread(len(self.slices), _PROBED_SLICES)
        probes = self.slices[indices]
        if not probes.numel() or probes.max() - probes.min() < _BLANK_RANGE:
            return Unsuitable.BLANK
        if is_inverted(probes) and _first_pass(1 - probes, self.weights)[0].max() >= _MIN_IN_IMAGE:
            return Unsuitable.CUT_OUT if is_cut_out(probes) else Unsuitable.INVERTED
        first_pass = self._look_at(indices)
        view, areas = first_pass.view, first_pass.aerated_areas
        is_volume = len(self.slices) >= _VOLUME_SLICES
        if view[0] < _least_probability(first_pass, max(probes.shape[2:])):
            reason = _WRONG_VIEWS[VIEWS[1 + int(view[1:].argmax())]]
            # A mediastinal window is mostly dark too, so that reason stands.
            is_window = reason == Unsuitable.OTHER_WINDOW
            return Unsuitable.CUT_OUT if not is_window and is_cut_out(probes) else reason
        if areas.max() < (_MIN_IN_VOLUME if is_volume else _MIN_IN_IMAGE):
            return Unsuitable.NO_LUNGS
        return Unsuitable.LUNGS_AT_END if is_volume and _are_at_end(areas, length) else None

    def _look_at(self, indices: Sequence[int]) -> _FirstPass:
        unseen = [index for index in indices if index not in self._seen]
        for start in range(0, len(unseen), _BATCH):
            batch = unseen[start : start + _BATCH]
            first_pass = _first_pass(self.field.show(self.slices[batch]), self.weights)
            self._seen.update(zip(batch, zip(*first_pass, strict=True), strict=True))
        rows = (self._seen[index] for index in indices)
        return _FirstPass(*map(torch.stack, zip(*rows, strict=True)))


def _are_at_end(areas: Tensor, length: float | None) -> bool:
    """Say whether the scan ends within open lungs, and holds only a short piece of them."""
    share_with_lung = float((areas > areas.max() / 4).float().mean())
    is_short = not length or share_with_lung * length < _MIN_LUNG_MM
    # A scan that is mostly lung is a part of a chest. It gets an answer, with a caution.
    return bool(is_open(areas)[[0, -1]].any()) and is_short and share_with_lung < 0.5


def _least_probability(first_pass: _FirstPass, side: int) -> float:
    """Return how probable the view of an axial chest must be for a scan to be accepted."""
    if side <= _SMALL_SIDE:
        return _MIN_IF_SMALL
    if first_pass.marked_areas.max() > _MUCH_LUNG:
        return _MIN_WITH_MUCH_LUNG
    has_little_lung = first_pass.aerated_areas.max() < _LITTLE_LUNG
    return _MIN_WITH_LITTLE_LUNG if has_little_lung else _MIN_PROBABILITY


@torch.no_grad()
def _first_pass(slices: Tensor, path: Path) -> _FirstPass:
    weights = _shared_weights(path)
    canvas = Canvas(weights.masker.scout or weights.masker.canvas.size)
    with torch.autocast("cpu", enabled=False):
        parts = (describe(weights.masker.unet, canvas(part).cpu()) for part in slices.split(_BATCH))
        areas, features = map(torch.cat, zip(*parts, strict=True))
        views = weights.views(features).softmax(1)
    aerated, marked = areas.T
    if max(slices.shape[2:]) < canvas.size:
        # The U-Net can overlook the lungs of a thumbnail, so the classical rule counts too.
        classical = [float(lung_area(image)) * has_lungs(image) for image in slices.split(1)]
        aerated = aerated.maximum(torch.tensor(classical))
    return _FirstPass(aerated, marked, views)
