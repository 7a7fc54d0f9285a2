"""The scanner's field of view, which can be far wider than the patient or cut through the lungs."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np
import torch
from torch import Tensor

from covnet.imaging import resize
from covnet.segmentation.inference.air import tissue_level
from covnet.segmentation.inference.framing import Box
from covnet.segmentation.probes import spread

_SIDE = 128
_PROBES = 8
_MIN_BODY, _WIDE_BELOW = 0.1, 0.55  # the body's share of the side
_MARGIN = 1.08
_MIN_WALL = 3  # pixels
_FLAT = 2 / 255
_MIN_RIM_IN_BODY, _MIN_CUT_SLICES = 0.3, 0.3
_MIN_DEEP = 0.08  # of the circle's middle
_MIN_PADDING, _MIN_ROUND = 0.02, 0.7  # of the image; of the circle's rim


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
        probes = slices[spread(len(slices), _PROBES)].float().cpu()
        small = resize(probes, (_SIDE, _SIDE))
        tissue, darkest = float(tissue_level(small).max()), float(small.min())
        # In a narrow window, what passes for tissue may be bone. The outline lies lower.
        outline, body = (
            (small[:, 0] > darkest + s * (tissue - darkest)).numpy() for s in (0.25, 0.5)
        )
        height, width = slices.shape[2:]
        cutting = (c for c in _circles(probes[:, 0].numpy()) if c.cuts(small[:, 0].numpy(), body))
        outside = None
        if circle := next(cutting, None):
            outside = torch.from_numpy(
                circle.radius(height, width) > 1 - 2 / (width * circle.across)
            )
        return cls(_body_box(outline, height, width), outside, tissue)

    def show(self, slices: Tensor) -> Tensor:
        """Return slices ``(..., H, W)`` as if they had the usual field."""
        if self.outside is not None:
            slices = slices.masked_fill(self.outside.to(slices.device), self.tissue)
        return self.crop(slices)

    def crop(self, values: Tensor) -> Tensor:
        """Return a view of the box of any ``(..., H, W)``."""
        return values[..., self.box[0], self.box[1]]


def _body_box(body: np.ndarray, height: int, width: int) -> Box:
    """A square around the largest solid area of all slices, if that is small."""
    kernel, shadow = np.ones((3, 3), np.uint8), np.zeros((_SIDE, _SIDE), np.uint8)
    for plane in body.view(np.uint8):
        shadow[cv2.morphologyEx(plane, cv2.MORPH_OPEN, kernel) > 0] = 1  # without the table
    outlines, _ = cv2.findContours(shadow, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    if outlines:
        left, top, across, down = cv2.boundingRect(max(outlines, key=cv2.contourArea))
        is_inside = min(left, top) > 0 and max(left + across, top + down) < _SIDE
        if is_inside and _MIN_BODY < max(across, down) / _SIDE < _WIDE_BELOW:
            half = _MARGIN * max(across * width, down * height) / (2 * _SIDE)
            centres = (top + down / 2) * height / _SIDE, (left + across / 2) * width / _SIDE
            rows, columns = (slice(max(round(c - half), 0), round(c + half)) for c in centres)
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

    def cuts(self, small: np.ndarray, body: np.ndarray) -> bool:
        """Say whether all beyond it is padding, and its rim runs through the body and a lung."""
        radius = self.radius(_SIDE, _SIDE)
        rim, beyond = (radius > 0.92) & (radius < 0.96), radius > 1.04
        if beyond.mean() < _MIN_PADDING or not rim.any() or np.ptp(small[:, beyond]) > _FLAT:
            return False
        if body[:, rim].mean() < _MIN_RIM_IN_BODY:
            return False
        cut = []
        for plane in body & (radius < 0.96):
            # Unlike the air around a body, a lung reaches from the rim far inwards, under tissue.
            _, labels = cv2.connectedComponents((~plane & (radius < 0.96)).view(np.uint8))
            is_cut = np.isin(labels, labels[rim]) & (labels > 0) & (plane.cumsum(0) > _MIN_WALL)
            cut.append(is_cut[radius < 0.5].mean() > _MIN_DEEP)
        return bool(np.mean(cut) >= _MIN_CUT_SLICES)


def _circles(probes: np.ndarray) -> Iterator[_Circle]:
    """Yield the outline of all that is not padding, if it is round; then the usual circle."""
    _, height, width = probes.shape
    padding = np.median(probes[:, :: height - 1 or 1, :: width - 1 or 1])
    visible = (probes.max(0) > padding + _FLAT) | (probes.min(0) < padding - _FLAT)
    outlines, _ = cv2.findContours(visible.view(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_NONE)
    if outlines:
        points = max(outlines, key=len)[:, 0]
        centre, reach = cv2.minEnclosingCircle(points)
        free = points[((points > 0) & (points < (width - 1, height - 1))).all(1)]
        is_round = np.linalg.norm(free - centre, axis=1) > reach - 1.5
        if is_round.sum() > _MIN_ROUND * len(free) and reach > _MIN_BODY * width:
            x, y = (2 * np.add(centre, 0.5) / (width, height) - 1).tolist()
            yield _Circle(x, y, 2 * reach / width, 2 * reach / height)
    yield _Circle()
