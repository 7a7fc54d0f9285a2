"""Putting the slices of a series in order, and checking that they make one volume."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from covnet.imaging.dicom.headers import Header
from covnet.imaging.dicom.privacy import DAMAGED
from covnet.imaging.refusal import UnreadableError, check_size
from covnet.imaging.volumes.grid import LPS_TO_RAS

COINCIDENT = 0.01  # mm
# Scanners round positions, to 0.1 mm at worst; a missing slice doubles a step.
_MAX_STEP_RATIO = 1.4
# A gap is accepted up to this many millimetres or this many steps, whichever is more.
_MAX_GAP, _MAX_GAP_STEPS = 20, 3.5
_MAX_MISSING_SHARE = 0.2


@dataclass(frozen=True, eq=False)
class Stack:
    """Slices in order.

    Attributes:
        slices: Their headers, head first.
        direction: -1 if ITK stacks them feet first, else 1. Masks are stored in ITK's order, so
            that they have the grid that it gives to the series.
        affine: From (column, row, slice in ITK's order) to RAS millimetres, with the mean step.
        voxel_volumes: The mm³ of one voxel of each slice, which reaches half way to its neighbours.
        notes: Gaps and uneven steps.
    """

    slices: list[Header]
    direction: int
    affine: NDArray[np.float64]
    voxel_volumes: NDArray[np.float64]
    notes: tuple[str, ...]


def is_even(depths: NDArray[np.float64]) -> bool:
    """Whether sorted positions are distinct and evenly spaced, but for rounding."""
    if len(depths) == 1:
        return True
    steps = np.diff(depths)
    drift = np.abs(depths - np.linspace(depths[0], depths[-1], len(depths))).max()
    least = steps.min()
    return bool(
        least >= COINCIDENT and steps.max() <= _MAX_STEP_RATIO * least and drift <= least / 2
    )


def stack_slices(headers: Sequence[Header], path: Path, *, gaps: bool = True) -> Stack:
    """Order slices that have no repeats by position, and judge any `gaps` between them.

    Raises:
        UnreadableError: If they are not one volume, or much of it is missing.
    """
    for header in headers:
        if not header.whole:
            raise UnreadableError(header.path, DAMAGED)
    first = headers[0].plane
    axes, normal = np.array(first.axes), np.array(first.normal)
    if len({header.shape for header in headers}) > 1 or not np.allclose(
        [header.plane.axes for header in headers], axes, atol=1e-3
    ):
        raise UnreadableError(
            path, "The series' slices differ in size or direction. Export one reconstruction."
        )
    check_size(path, len(headers), *headers[0].shape)

    slices = sorted(headers, key=lambda header: float(normal @ header.plane.origin))
    origins = np.array([header.plane.origin for header in slices])
    depths = origins @ normal
    notes: tuple[str, ...] = ()
    if len(slices) == 1:
        heights = np.array([headers[0].thickness or 1.0])
        step = normal * heights
    else:
        _check_in_line(origins, depths, path)
        if gaps and not is_even(depths):
            notes = (_uneven(np.diff(depths), min(header.thickness for header in slices), path),)
        heights = np.gradient(depths)
        step = (origins[-1] - origins[0]) / (len(slices) - 1)
    direction = 1 if np.cross(*axes) @ normal > 0 else -1
    affine = np.eye(4)
    affine[:3] = np.column_stack([*axes, direction * step, origins[::direction][0]])
    return Stack(slices, direction, LPS_TO_RAS @ affine, heights * first.area, notes)


def _check_in_line(origins: NDArray[np.float64], depths: NDArray[np.float64], path: Path) -> None:
    steps = np.diff(depths)
    if steps.min() >= COINCIDENT:
        share = (depths - depths[0]) / (depths[-1] - depths[0])
        line = origins[0] + np.outer(share, origins[-1] - origins[0])
        if np.linalg.norm(origins - line, axis=1).max() <= np.median(steps) / 2:
            return
    raise UnreadableError(
        path, "The series' slices are shifted against each other. Export one reconstruction."
    )


def _uneven(steps: NDArray[np.float64], thickness: float, path: Path) -> str:
    """Describe uneven steps. A gap is a step that is longer than both of its neighbours."""
    around = np.maximum(np.r_[0, steps[:-1]], np.r_[steps[1:], 0])
    missing = (steps - around)[(steps > _MAX_STEP_RATIO * around) & (steps > 1.1 * thickness)]
    apart = f"they lie {steps.min():.3g} to {steps.max():.3g} mm apart"
    if steps.max() > max(_MAX_GAP, _MAX_GAP_STEPS * statistics.median_low(steps.tolist())) or (
        len(missing) > 1 and missing.sum() > _MAX_MISSING_SHARE * steps.sum()
    ):
        raise UnreadableError(
            path, f"Many slices are missing: {apart}. Export the whole series again."
        )
    if len(missing):
        gaps = "a gap" if len(missing) == 1 else f"{len(missing)} gaps"
        return f"The series has {gaps}, where {missing.sum():.3g} mm of slices are missing."
    return f"The slices are unevenly spaced, or some are missing: {apart}."
