"""The scanner's field of view, which can be far wider than the patient or cut through the lungs."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np
import torch
from torch import Tensor

from covnet.imaging import resize
from covnet.segmentation.inference.air import interior, tissue_level, widen
from covnet.segmentation.inference.framing import Box
from covnet.segmentation.probes import spread

_SIDE = 128
_PROBED_SLICES = 8
# The field is wide if the body's share of the image's side lies between these two.
_MIN_BODY, _MAX_BODY = 0.1, 0.55
_MARGIN = 1.08
_MIN_BODY_GREY = 0.5  # Solid areas that are mostly darker are lungs without their body.
_FLAT_RANGE = 2 / 255  # Padding varies by no more than this.
_MIN_PADDING = 0.02  # The least share of the image that lies beyond a round field.
_MIN_ROUND = 0.7  # The least share of an outline that follows a circle.
# A round field cuts the lungs if this share of its rim lies in the body, and if in this share of
# the slices, lung that touches the rim fills `_MIN_CUT_LUNG` of the field's inner half.
_MIN_RIM_IN_BODY, _MIN_CUT_SLICES, _MIN_CUT_LUNG = 0.3, 0.3, 0.08
_MIN_WALL_PIXELS = 3  # Lung has at least this much chest wall in front of it.


@dataclass(frozen=True)
class Field:
    """How to show a scan as the usual field of view would.

    Attributes:
        box: The rows and columns around the body.
        outside: (H, W), the padding around a round field that cuts through the lungs, if any.
        tissue: The grey level that fills that padding, so that it is not taken for lung.

    Example:
        >>> slices = torch.zeros(1, 1, 128, 128)
        >>> slices[..., 50:70, 40:80] = 0.8
        >>> Field.of(slices).show(slices).shape
        torch.Size([1, 1, 44, 44])
    """

    box: Box
    outside: Tensor | None
    tissue: float

    @classmethod
    def of(cls, slices: Tensor) -> "Field":
        """Find the field of one scan ``(N, 1, H, W)`` in [0, 1]."""
        probes = slices[spread(len(slices), _PROBED_SLICES)].float().cpu()
        small = resize(probes, (_SIDE, _SIDE))
        tissue, darkest = float(tissue_level(small).max()), float(small.min())
        # In a narrow window, the level that is taken for tissue may be that of bone. So the
        # patient's outline is found at a lower level than the tissue is.
        is_solid, is_tissue = (
            (small[:, 0] > darkest + share * (tissue - darkest)).numpy() for share in (0.25, 0.5)
        )
        height, width = slices.shape[2:]
        outside = None
        for circle in _circles(probes[:, 0].numpy()):
            if circle.cuts_lungs(small[:, 0].numpy(), is_tissue):
                # The circle's outermost pixel is blurred with the padding, so it is filled too.
                inner_rim = 1 - 2 / (width * circle.across)
                outside = torch.from_numpy(circle.radius(height, width) > inner_rim)
                break
        # An opening removes the scanner's table, which is thin.
        is_solid = widen(interior(torch.from_numpy(is_solid))).numpy()
        return cls(_patient_box(small[:, 0].numpy(), is_solid, height, width), outside, tissue)

    def show(self, slices: Tensor) -> Tensor:
        """Return slices ``(..., H, W)`` as if they had the usual field."""
        if self.outside is not None:
            slices = slices.masked_fill(self.outside.to(slices.device), self.tissue)
        return self.crop(slices)

    def crop(self, values: Tensor) -> Tensor:
        """Return a view of the box of any ``(..., H, W)``."""
        return values[..., self.box[0], self.box[1]]


def _patient_box(small: np.ndarray, is_solid: np.ndarray, height: int, width: int) -> Box:
    """Return a square around the patient if that is small, or else the whole image."""
    projection = is_solid.max(0).view(np.uint8)
    outlines, _ = cv2.findContours(projection, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    if outlines:
        # A body is the largest area. Lungs that were cut out of it are several, and all count.
        is_body = np.median(small[is_solid]) >= _MIN_BODY_GREY
        patient = [max(outlines, key=cv2.contourArea)] if is_body else outlines
        left, top, across, down = cv2.boundingRect(np.concatenate(patient))
        is_inside = min(left, top) > 0 and max(left + across, top + down) < _SIDE
        if is_inside and _MIN_BODY < max(across, down) / _SIDE < _MAX_BODY:
            half_side = _MARGIN * max(across * width, down * height) / (2 * _SIDE)
            centres = (top + down / 2) * height / _SIDE, (left + across / 2) * width / _SIDE
            rows, columns = (
                slice(max(round(centre - half_side), 0), round(centre + half_side))
                for centre in centres
            )
            return rows, columns
    return slice(None), slice(None)


class _Circle(NamedTuple):
    """A centre and half axes, in coordinates that run from -1 to 1 across the image."""

    x: float = 0
    y: float = 0
    across: float = 1
    down: float = 1

    def radius(self, height: int, width: int) -> np.ndarray:
        """Return each pixel's distance from the centre, which is 1 on the circle."""
        rows, columns = ((np.arange(side) + 0.5) / side * 2 - 1 for side in (height, width))
        return np.asarray(
            np.hypot((rows[:, None] - self.y) / self.down, (columns - self.x) / self.across)
        )

    def cuts_lungs(self, small: np.ndarray, is_tissue: np.ndarray) -> bool:
        """Say whether all beyond it is padding, and its rim runs through the body and a lung."""
        radius = self.radius(_SIDE, _SIDE)
        rim, beyond = (radius > 0.92) & (radius < 0.96), radius > 1.04
        if beyond.mean() < _MIN_PADDING or not rim.any() or np.ptp(small[:, beyond]) > _FLAT_RANGE:
            return False
        if is_tissue[:, rim].mean() < _MIN_RIM_IN_BODY:
            return False
        cut_slices = []
        for plane in is_tissue & (radius < 0.96):
            # Unlike the air around a body, a lung reaches from the rim far inwards, under tissue.
            _, labels = cv2.connectedComponents((~plane & (radius < 0.96)).view(np.uint8))
            is_cut = (
                np.isin(labels, labels[rim]) & (labels > 0) & (plane.cumsum(0) > _MIN_WALL_PIXELS)
            )
            cut_slices.append(is_cut[radius < 0.5].mean() > _MIN_CUT_LUNG)
        return bool(np.mean(cut_slices) >= _MIN_CUT_SLICES)


def _circles(probes: np.ndarray) -> Iterator[_Circle]:
    """Yield the outline of all that is not padding, if it is round; then the inscribed circle."""
    _, height, width = probes.shape
    padding = np.median(probes[:, :: height - 1 or 1, :: width - 1 or 1])
    visible = (probes.max(0) > padding + _FLAT_RANGE) | (probes.min(0) < padding - _FLAT_RANGE)
    outlines, _ = cv2.findContours(visible.view(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_NONE)
    if outlines:
        points = max(outlines, key=len)[:, 0]
        centre, radius = cv2.minEnclosingCircle(points)
        off_border = points[((points > 0) & (points < (width - 1, height - 1))).all(1)]
        is_round = np.linalg.norm(off_border - centre, axis=1) > radius - 1.5
        if is_round.sum() > _MIN_ROUND * len(off_border) and radius > _MIN_BODY * width:
            x, y = (2 * np.add(centre, 0.5) / (width, height) - 1).tolist()
            yield _Circle(x, y, 2 * radius / width, 2 * radius / height)
    yield _Circle()
