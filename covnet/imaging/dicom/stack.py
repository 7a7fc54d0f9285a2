"""Putting the slices of a series in order, and checking that they make a whole volume."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from covnet.imaging.dicom.headers import Header
from covnet.imaging.dicom.privacy import DAMAGED
from covnet.imaging.refusal import UnreadableError, check_size

# Scanners round positions, to 0.1 mm at worst; a missing slice doubles a step.
_MAX_STEP_RATIO = 1.4
_LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])


@dataclass(frozen=True, eq=False)
class Stack:
    """Evenly spaced slices.

    Attributes:
        slices: Their headers, head first.
        affine: From (column, row, slice) to RAS millimetres.
    """

    slices: list[Header]
    affine: NDArray[np.float64]


def place(header: Header) -> tuple[float, ...]:
    """A slice's position, equal for slices that coincide."""
    return tuple(round(x, 2) for x in header.plane.origin) if header.plane else ()


def stack_slices(headers: Sequence[Header], path: Path) -> Stack:
    """Order a series by position, less copies of a slice and repeats of the whole acquisition.

    Raises:
        UnreadableError: If the slices are not one whole volume.
    """
    for header in headers:
        if not header.whole:
            raise UnreadableError(header.path, DAMAGED)
    headers = _without_repeats(headers)
    planes = [header.plane for header in headers if header.plane and header.frames == 1]
    if len(planes) < len(headers):
        raise UnreadableError(
            path,
            "Multi-frame DICOM is not supported. Export one file per slice, or convert it to "
            "NIfTI with dcm2niix.",
        )
    axes, normal = np.array(planes[0].axes), np.array(planes[0].normal)
    if len({header.shape for header in headers}) > 1 or not np.allclose(
        [plane.axes for plane in planes], axes, atol=1e-3
    ):
        raise UnreadableError(
            path, "The series' slices differ in size or direction. Export one reconstruction."
        )
    check_size(path, len(headers), *headers[0].shape)

    origins = np.array([plane.origin for plane in planes])
    order = np.argsort(origins @ normal)
    origins = origins[order]
    if len(origins) > 1:
        step = _even_step(origins, normal, path)
    else:
        step = normal * (headers[0].thickness or 1)
    affine = np.eye(4)
    affine[:3] = np.column_stack([*axes, step, origins[0]])
    return Stack([headers[index] for index in order], _LPS_TO_RAS @ affine)


def _without_repeats(headers: Sequence[Header]) -> list[Header]:
    unique: dict[tuple[object, ...], Header] = {}
    for header in headers:
        unique.setdefault((header.instance, place(header)), header)
    ordered = sorted(unique.values(), key=lambda header: header.acquisition)
    first = next(list(run) for _, run in groupby(ordered, lambda header: header.acquisition))
    # Acquisitions are phases if the first covers the series; otherwise they are steps of the table.
    return first if set(map(place, first)) == set(map(place, ordered)) else ordered


def _even_step(
    origins: NDArray[np.float64], normal: NDArray[np.float64], path: Path
) -> NDArray[np.float64]:
    gaps = np.diff(origins @ normal)
    if gaps.min() < 0.01:
        raise UnreadableError(
            path,
            "The series has duplicate slices: different images at one position. Export one "
            "reconstruction.",
        )
    drift = np.linalg.norm(origins - np.linspace(origins[0], origins[-1], len(origins)), axis=1)
    if gaps.max() > _MAX_STEP_RATIO * gaps.min() or drift.max() > gaps.min() / 2:
        raise UnreadableError(
            path,
            f"Slices are missing or unevenly spaced: they lie {gaps.min():.3g} to "
            f"{gaps.max():.3g} mm apart. Export the whole series again.",
        )
    step: NDArray[np.float64] = (origins[-1] - origins[0]) / len(gaps)
    return step
