"""Which slices show open lungs, and whether a scan shows lungs at all."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from covnet.descriptors import hog
from covnet.errors import CovnetError
from covnet.imaging import resize
from covnet.segmentation.classical.clustering import grey_levels
from covnet.segmentation.classical.masks import GreyImage, fuzzy_lungs, fuzzy_regions, working_image
from covnet.segmentation.classical.morphology import body_outline
from covnet.segmentation.probes import spread

_OPEN_SHARE = 0.5

_PROBED_SLICES = 24
_VOLUME_SLICES = 8
# Shares of the body. A lone image may show only the lungs' tips; a volume must show more
# than bowel gas would.
_MIN_IN_IMAGE = 0.03
_MIN_IN_VOLUME = 0.1
_MAX_AREA = 0.92
_MIN_CONTRAST = 25  # grey levels

_HOG_SIDE = 180
_HOG_CELL = 4
_HOG_LENGTH = (_HOG_SIDE // _HOG_CELL - 1) ** 2 * 2 * 2 * 9


def lung_area(slices: Tensor) -> Tensor:
    """Return the share ``(N,)`` of each slice ``(N, 1, H, W)`` that :func:`fuzzy_lungs` marks."""
    return torch.cat([fuzzy_lungs(batch).float().mean((1, 2, 3)) for batch in slices.split(16)])


def is_open(areas: Tensor) -> Tensor:
    """Say which of one scan's slices have at least half the lung area of its best slice.

    The rule is relative, so it holds for any field of view and any size of patient.

    Example:
        >>> is_open(torch.tensor([0.0, 0.05, 0.2, 0.3, 0.1]))
        tensor([False, False,  True,  True, False])
    """
    largest = areas.max() if len(areas) else 0.0
    return (areas > 0) & (areas >= _OPEN_SHARE * largest)


def has_lungs(slices: Tensor) -> bool:
    """Say whether one scan ``(N, 1, H, W)``, an image or a volume, shows lungs.

    It looks for a sizeable, clearly dark region within a body, in at most 24 evenly spread
    slices, from the middle outwards. This catches the wrong file or body part; it is no proof
    that an image is a chest CT.
    """
    probes = sorted(spread(len(slices), _PROBED_SLICES), key=lambda i: abs(i - len(slices) / 2))
    least = _MIN_IN_VOLUME if len(slices) >= _VOLUME_SLICES else _MIN_IN_IMAGE
    return any(
        least < _share_of_body(grey_levels(slices[i : i + 1])[0]) < _MAX_AREA for i in probes
    )


def _share_of_body(image: GreyImage) -> float:
    """Return the lungs' share of the body, or 0 if they are not clearly darker than the rest."""
    # In noise, neighbours differ as much as any two pixels do; in anatomy, far less.
    levels = image.astype(np.float32)
    if min(levels.shape) < 2 or np.diff(levels).var() >= levels.var():
        return 0.0
    small = working_image(image)[0]
    dark, lungs = fuzzy_regions(small)
    if not lungs.any() or np.median(small[~dark]) - small[lungs].mean() < _MIN_CONTRAST:
        return 0.0
    body = body_outline(dark)
    return float((lungs & body).sum() / body.sum())


class OpenLungSVM(nn.Module):
    """Tells open lungs from closed ones by a linear SVM on HOG (180², cells of 4×4 pixels).

    Its state is two buffers of fixed shape. Until it is fitted, every margin is 0.
    """

    weight: Tensor
    bias: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("weight", torch.zeros(_HOG_LENGTH))
        self.register_buffer("bias", torch.zeros(()))

    @torch.no_grad()
    def fit(self, batches: Iterable[Tensor], is_open: Tensor) -> None:
        """Fit the SVM. The features take 0.28 MB a slice.

        Args:
            batches: Slices ``(B, 1, H, W)``, whose size may differ from batch to batch.
            is_open: A bool for each slice, in the order of the batches.
        """
        from sklearn.svm import SVC  # Slow to import, and not needed to apply the model.

        labels = is_open.bool().cpu()
        if labels.all() or not labels.any():
            raise CovnetError(
                "The open-lung SVM needs both open and closed slices to learn from. "
                "Give it whole volumes, or select slices by lung area."
            )
        features = torch.empty(len(labels), _HOG_LENGTH)
        filled = 0
        for part in (part for batch in batches for part in self._describe(batch)):
            if filled + len(part) <= len(labels):
                features[filled : filled + len(part)] = part
            filled += len(part)
        if filled != len(labels):
            raise ValueError(f"Got {filled} slices for {len(labels)} labels")
        # There are far fewer slices than features, so the Gram matrix is the small form.
        svm = SVC(kernel="precomputed", class_weight="balanced")
        svm.fit((features @ features.T).numpy(), labels.numpy())
        duals = torch.zeros(len(labels))
        duals[svm.support_] = torch.tensor(svm.dual_coef_[0], dtype=duals.dtype)
        self.weight.copy_(duals @ features)
        self.bias.fill_(svm.intercept_[0])

    def forward(self, slices: Tensor) -> Tensor:
        """Return the margins ``(N,)`` of slices ``(N, 1, H, W)``, positive for open lungs."""
        margins = [(part * self.weight).sum(1) + self.bias for part in self._describe(slices)]
        return torch.cat(margins).to(slices.device)

    def choose(self, batches: Iterable[Tensor], by_area: Sequence[bool]) -> list[bool]:
        """Say which of one volume's slices are open. If none is accepted, lung area decides."""
        chosen: list[bool] = (torch.cat([self(batch) for batch in batches]) > 0).tolist()
        return chosen if any(chosen) else list(by_area)

    def _describe(self, slices: Tensor) -> Iterable[Tensor]:
        for batch in slices.split(16):
            small = resize(batch.to(self.weight), (_HOG_SIDE, _HOG_SIDE))
            yield hog(
                small,
                orientations=9,
                pixels_per_cell=(_HOG_CELL, _HOG_CELL),
                cells_per_block=(2, 2),
            )
