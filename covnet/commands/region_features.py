"""The IBSI's features of one region of a scan, from its own voxels in Hounsfield units (HU).

The steps and their order are those of the Image Biomarker Standardisation Initiative (Zwanenburg
et al. 2020): resample, leave out the voxels beyond a range, put the rest into bins, and count. The
formulas that turn counts into features are those of the descriptors `first_order` and `glcm`.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from covnet.descriptors import GLCM, FirstOrder
from covnet.descriptors.first_order import intensity_features
from covnet.descriptors.glcm import DIRECTIONS, matrix_features
from covnet.errors import CovnetError
from covnet.imaging import Scan
from covnet.imaging.window import AIR

COLUMNS = ("voxels", "volume_ml", *FirstOrder.names, *GLCM.names)
BIN_WIDTH = 25.0
# Noise reaches a little below air. This far below it lies only the padding around a field of view.
_PADDING = -1500
# A co-occurrence matrix has the square of this many cells.
_MAX_BINS = 4096
_MAX_ENLARGEMENT = 8


@dataclass(frozen=True)
class Preparation:
    """How a region's voxels are prepared. Features are comparable only if this is the same.

    Attributes:
        range: The lowest and highest HU that count. By default, all voxels count but for padding.
        bin_width: The width of a bin in HU.
        spacing: The side in millimetres to which the pixels of each slice are resampled.
    """

    range: Sequence[float] | None = None
    bin_width: float = BIN_WIDTH
    spacing: float | None = None

    def __post_init__(self) -> None:
        if self.range is not None and not (
            len(self.range) == 2 and -math.inf < self.range[0] < self.range[1]
        ):
            raise CovnetError(
                "The range needs two values in HU, the lower one first, as in --range -500 400."
            )
        if not 0 < self.bin_width < math.inf:
            raise CovnetError("The width of a bin must be above 0 HU, as in --bin_width 25.")
        if self.spacing is not None and not 0 < self.spacing < math.inf:
            raise CovnetError("The spacing must be above 0 millimetres, as in --spacing 1.")

    def keeps(self, hu: NDArray[Any]) -> NDArray[np.bool_]:
        """Say which of some voxels count."""
        if self.range is None:
            return hu > _PADDING
        return (hu >= self.range[0]) & (hu <= self.range[1])

    def bins(self, hu: NDArray[Any]) -> NDArray[np.intp]:
        """Return the bin of each voxel, counted from 1.

        Without a range, the edges are multiples of the width, and the first bin holds air and any
        noise below it.
        """
        start = AIR - AIR % self.bin_width if self.range is None else self.range[0]
        positions = (hu.astype(np.float64) - start) / self.bin_width
        return positions.clip(0, _MAX_BINS).astype(np.intp) + 1


class _Slice(NamedTuple):
    """The voxels of a slice that count: where they are, their HU, and their volume in mm³."""

    inside: NDArray[np.bool_]
    hu: NDArray[Any]
    volume: float


def region_features(
    scan: Scan, mask: NDArray[np.bool_], preparation: Preparation
) -> dict[str, float]:
    """Return the `COLUMNS` of an (N, H, W) region. A feature that is not defined is NaN."""
    slices = list(_prepared(scan, mask, preparation))
    row = dict.fromkeys(COLUMNS, math.nan)
    row["voxels"] = sum(len(part.hu) for part in slices)
    if scan.voxel_volumes is not None:
        row["volume_ml"] = sum(part.volume for part in slices) / 1000
    if not row["voxels"]:
        return row
    values, occurrences = np.unique(
        np.concatenate([part.hu for part in slices]), return_counts=True
    )
    bins = preparation.bins(values)
    if bins[-1] > _MAX_BINS:
        raise CovnetError(
            f"Its region reaches {values[-1]:g} HU, which needs more than {_MAX_BINS:,} bins. Give "
            "a larger --bin_width or a narrower --range."
        )
    row |= _first_order(values, occurrences, bins)
    return row | _cooccurrence(slices, preparation, int(bins[-1]))


def _prepared(scan: Scan, mask: NDArray[np.bool_], preparation: Preparation) -> Iterator[_Slice]:
    assert scan.hu is not None
    scales = _scales(scan, preparation.spacing)
    for number in np.flatnonzero(mask.any((1, 2))):
        hu, inside = scan.hu[number, 0].numpy(), mask[number]
        voxel = math.nan if scan.voxel_volumes is None else float(scan.voxel_volumes[number])
        if scales is not None:
            hu, inside = _resampled(hu, scales).round(), _resampled(inside, scales) >= 0.5
            voxel *= math.prod(scales)
        values = hu[inside]
        if not (kept := preparation.keeps(values)).all():
            values, inside = values[kept], inside & preparation.keeps(hu)
        yield _Slice(inside, values, voxel * len(values))


def _scales(scan: Scan, spacing: float | None) -> list[float] | None:
    """Return the height and width of a resampled pixel, in the scan's own pixels."""
    if spacing is None:
        return None
    if scan.spacing is None:
        raise CovnetError("It does not state its pixel size, so --spacing cannot resample it.")
    if max(scan.spacing[1:]) > _MAX_ENLARGEMENT * spacing:
        raise CovnetError(
            f"--spacing {spacing:g} is far finer than its pixels of {max(scan.spacing[1:]):.3g} "
            "mm. Give the spacing in millimetres."
        )
    # Headers hold the pixel size in float32, whose rounding must not add a row to the new grid.
    return [spacing / float(f"{side:.6g}") for side in scan.spacing[1:]]


def _resampled(plane: NDArray[Any], scales: Sequence[float]) -> NDArray[np.float64]:
    """Interpolate linearly on a grid that has the same centre and covers the whole slice."""
    for scale in scales:
        old, new = len(plane), math.ceil(round(len(plane) / scale, 6))
        positions = ((np.arange(new) - (new - 1) / 2) * scale + (old - 1) / 2).clip(0, old - 1)
        before = positions.astype(np.intp)
        share = (positions - before)[:, None]
        # After two transposes, the rows and the columns have both been resampled.
        plane = (plane[before] * (1 - share) + plane[(before + 1).clip(max=old - 1)] * share).T
    return plane


def _first_order(
    values: NDArray[Any], occurrences: NDArray[np.intp], bins: NDArray[np.intp]
) -> dict[str, float]:
    """Describe the distinct HU of a region, in rising order, given how often each occurs."""
    counts = np.bincount(bins - 1, occurrences)
    arguments = (torch.from_numpy(array).double()[None] for array in (values, occurrences, counts))
    row = dict(zip(FirstOrder.names, intensity_features(*arguments)[0].tolist(), strict=True))
    # Of tied modes, the IBSI takes the one nearest the mean, and then the lower one.
    modes = np.flatnonzero(counts == counts.max()) + 1
    row["ih_mode"] = float(modes[np.abs(modes - row["ih_mean"]).round(9).argmin()])
    if not values.astype(np.float64) @ occurrences:
        row["stat_cov"] = math.nan
    if row["stat_iqr"] and not row["stat_qcod"]:  # The two quartiles add up to 0 HU.
        row["stat_qcod"] = math.nan
    return row


def _cooccurrence(
    slices: Sequence[_Slice], preparation: Preparation, highest: int
) -> dict[str, float]:
    """Describe one matrix, to which all slices and all four directions in a slice contribute."""
    height, width = slices[0].inside.shape
    # An extra row and column keep a neighbour from wrapping round. Bin 0 is outside the region.
    padded = np.zeros((height + 2, width + 1), bool)
    bins_by_pixel, side = np.zeros(padded.size, np.int16), highest + 1
    counts = np.zeros(side * side, np.int64)
    for part in slices:
        padded[:height, :width] = part.inside
        pixels, bins = np.flatnonzero(padded), preparation.bins(part.hu)
        bins_by_pixel[pixels] = bins
        matrix_rows = bins * side
        for down, across in DIRECTIONS:
            neighbours = bins_by_pixel[down * (width + 1) + across :].take(pixels)
            np.add.at(counts, matrix_rows + neighbours, 1)
        bins_by_pixel.fill(0)
    matrix = torch.from_numpy(counts).view(side, side)[1:, 1:].double()
    if not matrix.any():
        return {}
    joint = ((matrix + matrix.T) / (2 * matrix.sum())).reshape(1, -1)
    features = matrix_features(joint, highest, joint.new_full((1, 1), highest))
    return dict(zip(GLCM.names, features[0].tolist(), strict=True))
