"""Generated chest CT with known patients, lungs and lesions, for the demo and the tests.

A lesion makes a lung brighter, which would let a histogram read the label. So a healthy lung holds
the same amount of haze, scattered as fine markings, and a diseased slice is given exactly the grey
values of its healthy twin. Only their arrangement inside the lungs differs.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

import cv2
import numpy as np
from numpy.typing import NDArray

Field = NDArray[np.float32]
Mask = NDArray[np.bool_]
_Value = TypeVar("_Value", bound=np.generic)

MIN_SIZE = 32

# Hounsfield units.
_WINDOW_CENTRE, _WINDOW_WIDTH = -600.0, 1500.0
_AIR, _FAT, _MUSCLE, _BLOOD, _BONE = -1000.0, -110.0, 50.0, 60.0, 400.0
_VESSEL = 480.0  # Added to the lung's own density.


@dataclass(frozen=True)
class Phantom:
    """One patient's scan. Each array is ``(slices, size, size)``, head first and front up.

    Attributes:
        slices: Grey values in a lung window (centre -600 HU, width 1500 HU).
        lungs: Both lungs, lesions included.
        lesions: Ground-glass patches; empty for a healthy patient.
    """

    slices: NDArray[np.uint8]
    lungs: Mask
    lesions: Mask


def draw_patient(
    seed: int | Sequence[int],
    *,
    diseased: bool,
    slices: int = 8,
    size: int = 128,
    decoys: bool = True,
) -> Phantom:
    """Draw one patient's chest from the apex of the lungs to their base.

    Args:
        seed: Settles the anatomy, which does not depend on the other arguments.
        diseased: Whether every slice has lesions.
        slices: How many slices to draw.
        size: Their height and width in pixels.
        decoys: Give healthy lungs their markings. Without, the lesions alone tell the classes
            apart, as a test of saliency needs; but so does a histogram.

    Raises:
        ValueError: If there is no slice to draw, or no room for lungs.

    Example:
        >>> phantom = draw_patient(0, diseased=True, slices=4, size=64)
        >>> phantom.slices.shape, bool(phantom.lesions.any(axis=(1, 2)).all())
        ((4, 64, 64), True)
    """
    if slices < 1:
        raise ValueError(f"A phantom needs at least one slice, not {slices}.")
    if size < MIN_SIZE:
        raise ValueError(f"A phantom needs a size of at least {MIN_SIZE} pixels, not {size}.")
    chest = _Chest(np.random.default_rng(seed), size)
    drawn = [chest.draw((index + 0.5) / slices, diseased, decoys) for index in range(slices)]
    grey, lungs, lesions = (np.stack(part) for part in zip(*drawn, strict=True))
    return Phantom(grey, lungs, lesions)


class _Chest:
    """One anatomy, in coordinates where the body is roughly the unit disc and y points back.

    Pairs hold the patient's right side first. ``level`` runs from 0 (apex) to 1 (base).
    """

    def __init__(self, rng: np.random.Generator, size: int) -> None:
        self.rng, self.size = rng, size
        uniform = rng.uniform

        axis = (np.arange(size, dtype=np.float32) + 0.5) * (2 / size) - 1
        across, down = np.meshgrid(axis - uniform(-0.05, 0.05), axis - uniform(-0.1, 0.1))
        tilt = uniform(-0.12, 0.12)
        # A smooth warp bends every outline in a way that is this patient's alone.
        warp = np.clip(rng.standard_normal((2, 7, 7), dtype=np.float32), -1.5, 1.5)
        self.x = (across + tilt * down) / uniform(0.74, 0.86) + 0.035 * self._enlarge(warp[0])
        self.y = (down - tilt * across) / uniform(0.56, 0.76) + 0.045 * self._enlarge(warp[1])
        self.radius = np.hypot(self.x, self.y)
        self.ribs = np.arctan2(self.y, self.x) * uniform(9, 13) + uniform(0, 2 * np.pi)
        self.marbling = self._texture(32) > 0.2

        self.wall = uniform(0.76, 0.85)
        self.fat = uniform(0.03, 0.1)
        self.mediastinum = rng.uniform(0.07, 0.13, 2).tolist()
        self.lung_depth = rng.uniform(0.62, 0.8, 2).tolist()
        self.heart = (uniform(0.04, 0.16), uniform(-0.36, -0.2), uniform(0.24, 0.33))
        self.spine = (uniform(-0.03, 0.03), uniform(0.48, 0.58), uniform(0.1, 0.13))
        self.lung_density = uniform(-900, -830)
        self.noise = uniform(8, 20)
        self.haze_share = uniform(0.14, 0.24)
        # Resizing smooths markings more than patches. Varying the markings between patients keeps
        # that difference from showing in a histogram.
        self.haze = uniform(300, 440)
        self.marking_cells = int(rng.integers(28, 44))
        self.marking_blur = uniform(0.004, 0.008)
        self.lesion_layout = rng.standard_normal((2, 9, 9), dtype=np.float32)

    def draw(
        self, level: float, diseased: bool, decoys: bool
    ) -> tuple[NDArray[np.uint8], Mask, Mask]:
        """Return the grey values, lungs and lesions of one slice."""
        lungs = self._lungs(level)
        density = self._tissues(level)
        density[lungs] = self.lung_density + 25 * self.y[lungs]  # Gravity compresses the back.
        density += _VESSEL * self._vessels() * lungs
        density = self._blur(density, 1 / 200)
        density += self.noise * self.rng.standard_normal(lungs.shape, dtype=np.float32)
        markings = self._highest(self._texture(min(self.marking_cells, self.size // 2)), lungs)
        haze = self._blur(self.haze * markings.astype(np.float32), self.marking_blur) * lungs
        patches = self._lesion_field(level)  # Always drawn, so both classes use the same noise.

        healthy = _window(density + haze)
        if not diseased:
            return healthy if decoys else _window(density), lungs, np.zeros_like(lungs)
        gathered = _rearrange(haze, patches, lungs)
        return _rearrange(healthy, density + gathered, lungs), lungs, self._highest(patches, lungs)

    def _blur(self, field: Field, share_of_size: float) -> Field:
        return np.asarray(cv2.GaussianBlur(field, (0, 0), share_of_size * self.size))

    def _ellipse(self, x: float, y: float, half_width: float, half_depth: float) -> Mask:
        inside = ((self.x - x) / half_width) ** 2 + ((self.y - y) / half_depth) ** 2 < 1
        return np.asarray(inside)

    def _heart(self, level: float) -> Mask:
        x, y, radius = self.heart
        radius *= 0.35 + 0.65 * float(np.exp(-(((level - 0.7) / 0.35) ** 2)))
        return self._ellipse(x * level, y, radius, 1.15 * radius)

    def _lungs(self, level: float) -> Mask:
        growth = 0.7 + 0.3 * float(np.sin(np.pi * min(level / 1.2, 0.5)))
        diaphragm = max(level - 0.75, 0)  # It replaces the front of the lungs first.
        lungs = np.zeros(self.x.shape, dtype=bool)
        for side, gap, depth in zip((-1, 1), self.mediastinum, self.lung_depth, strict=True):
            half_width = growth * (self.wall - gap) / 2 + 0.04
            half_depth = growth * depth - 0.6 * diaphragm
            lung = self._ellipse(
                side * (gap + half_width - 0.03), 0.03 + 0.6 * diaphragm, half_width, half_depth
            )
            lungs |= lung & (side * self.x > gap)
        x, y, radius = self.spine
        lungs &= ~self._heart(level) & ~self._ellipse(x, y, 1.5 * radius, 2 * radius)
        lungs &= self.radius < self.wall
        return lungs

    def _tissues(self, level: float) -> Field:
        density = np.full(self.x.shape, _AIR, dtype=np.float32)
        density[self.radius < 1] = _FAT
        density[(self.radius < 1 - self.fat) & ~self.marbling] = _MUSCLE
        cage = np.abs(self.radius - self.wall - 0.045) < 0.025
        density[cage & (np.cos(self.ribs + 9 * level) > 0.3)] = _BONE
        density[self._heart(level)] = _BLOOD
        x, y, radius = self.spine
        density[self._ellipse(x, y, radius, 1.3 * radius)] = _BONE
        density[self._ellipse(x, y + 1.6 * radius, 0.4 * radius, 0.5 * radius)] = _MUSCLE
        if level < 0.35:
            density[self._ellipse(0, 0.02, 0.04, 0.055)] = _AIR  # The trachea.
        return density

    def _vessels(self) -> Field:
        """Vessels cut across: bright dots, which crowd towards the hila."""
        score = self._texture(min(64, self.size)) - 1.2 * np.hypot(np.abs(self.x) - 0.25, self.y)
        return np.asarray(np.clip(2 * (score - 1.3), 0, 1))

    def _lesion_field(self, level: float) -> Field:
        """Broad hills with ragged edges, which drift from one slice to the next."""
        first, second = self.lesion_layout
        layout = first * np.cos(2 * level) + second * np.sin(2 * level)
        return self._enlarge(layout.astype(np.float32)) + np.float32(0.12) * self._texture(28)

    def _highest(self, score: Field, lungs: Mask) -> Mask:
        return np.asarray(lungs & (score > np.quantile(score[lungs], 1 - self.haze_share)))

    def _texture(self, cells: int) -> Field:
        return self._enlarge(self.rng.standard_normal((cells, cells), dtype=np.float32))

    def _enlarge(self, coarse: Field) -> Field:
        shape = (self.size, self.size)
        return np.asarray(cv2.resize(coarse, shape, interpolation=cv2.INTER_CUBIC), np.float32)


def _rearrange(values: NDArray[_Value], like: Field, within: Mask) -> NDArray[_Value]:
    """Permute the values within a mask so that they rise and fall as ``like`` does."""
    result = values.copy()
    places = np.flatnonzero(within)[np.argsort(like[within], kind="stable")]
    result.flat[places] = np.sort(values[within])
    return result


def _window(density: Field) -> NDArray[np.uint8]:
    grey = 255 * ((density - _WINDOW_CENTRE) / _WINDOW_WIDTH + 0.5)
    return np.clip(np.rint(grey), 0, 255).astype(np.uint8)
