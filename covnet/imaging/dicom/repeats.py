"""Leaving out the slices that a series holds more than once."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from covnet.imaging.dicom.frames import decode
from covnet.imaging.dicom.headers import Header
from covnet.imaging.dicom.joining import groups
from covnet.imaging.dicom.stack import COINCIDENT, is_even
from covnet.imaging.refusal import UnreadableError

_MAX_REACH = 5.0  # mm
# A spectrum is considered if it has this share of the slices of the most complete one.
_MIN_SPECTRUM_SHARE = 0.7


def without_repeats(headers: Sequence[Header], path: Path) -> list[Header]:
    """Keep the longest acquisition, and from the others what it does not cover.

    Raises:
        UnreadableError: If nothing tells which of two images at one position belongs.
    """
    unique: dict[tuple[object, ...], Header] = {}
    for header in _of_one_spectrum(headers):
        unique.setdefault((header.instance or header.path, header.frame, header.place), header)
    if is_even(np.sort([header.plane.depth for header in unique.values()])):
        return list(unique.values())

    acquisitions = defaultdict(list)
    for header in sorted(unique.values(), key=lambda header: header.acquisition):
        acquisitions[header.acquisition].append(header)
    remaining = sorted(acquisitions.values(), key=_positions, reverse=True)
    kept: list[Header] = []
    while remaining:
        run = _one_per_position(remaining.pop(0), path)
        kept += run
        depths = np.array([header.plane.depth for header in run])
        reach = min(np.median(np.diff(depths)) / 2, _MAX_REACH) if len(run) > 1 else 0
        uncovered = (
            [header for header in other if not _covers(depths, reach, header.plane.depth)]
            for other in remaining
        )
        remaining = list(filter(None, uncovered))
    return kept


def _positions(headers: Sequence[Header]) -> int:
    return len({header.place for header in headers})


def _of_one_spectrum(headers: Sequence[Header]) -> Sequence[Header]:
    """Of the spectra that show one part of the body, keep the most conventional one.

    Acquisitions that follow one another, such as the chest and the abdomen, may each have their
    own tube voltage. They are all kept.
    """
    spectra = groups(headers, lambda header: header.spectrum)
    if len(spectra) < 2:
        return headers
    enough = _MIN_SPECTRUM_SHARE * max(map(_positions, spectra))
    spectra.sort(key=lambda run: (_positions(run) < enough, run[0].spectrum.preference))
    kept: list[Header] = []
    for run in spectra:
        depths = [header.plane.depth for header in kept]
        low, high = min(depths, default=np.inf), max(depths, default=-np.inf)
        inside = sum(low - COINCIDENT < header.plane.depth < high + COINCIDENT for header in run)
        if 2 * inside < len(run):
            kept += run
    return kept


def _covers(depths: NDArray[np.float64], reach: float, depth: float) -> bool:
    inside = depths[0] < depth < depths[-1]
    return bool(np.abs(depths - depth).min() < reach * inside + COINCIDENT)


def _one_per_position(run: list[Header], path: Path) -> list[Header]:
    """Return one image for each position, in order of position.

    Of different images at one position, the one with the lowest instance number is kept, provided
    that those numbers rise or fall steadily, as they do in one pass of the scanner.
    """
    positions: list[list[Header]] = []
    for header in sorted(run, key=lambda header: header.plane.depth):
        if not positions or header.plane.depth - positions[-1][0].plane.depth >= COINCIDENT:
            positions.append([])
        positions[-1].append(header)
    differing = [images for images in positions if not _are_copies(images)]
    if not differing:
        return [images[0] for images in positions]

    kept = [min(images, key=_number) for images in positions]
    numbers = [_number(header) for header in kept]
    one_pass = len(set(numbers)) == len(kept) > 1 and sorted(numbers) in (numbers, numbers[::-1])
    if one_pass and all(len(set(map(_number, images))) == len(images) for images in differing):
        return kept
    raise UnreadableError(
        path,
        "The series has duplicate slices: different images at one position, and no numbers that "
        "tell them apart. Export one reconstruction.",
    )


def _are_copies(images: list[Header]) -> bool:
    if len(images) == 1:
        return True
    first = decode(images[0])
    return all(np.array_equal(first, decode(other)) for other in images[1:])


def _number(header: Header) -> tuple[int, int]:
    return header.instance_number, header.frame
