"""The one way from a scan to its masks, its measurements and the doubts about them.

No rule here changes a mask. A rule raises a caution, and may withhold the grade.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from covnet.imaging import LUNG_WINDOW, Scan
from covnet.segmentation.cautions import WITHOUT_GRADE, Caution
from covnet.segmentation.classical.open_lungs import is_open
from covnet.segmentation.inference.field import Field
from covnet.segmentation.inference.masker import Marks, Masker
from covnet.segmentation.measuring.density import densities, noise_level
from covnet.segmentation.measuring.doubtful_areas import air_beside_lungs, airless_lesions
from covnet.segmentation.measuring.grading import (
    Involvement,
    column_sums,
    involvement_of_columns,
    lies_sideways,
    midline,
    slice_weights,
)

# What was left out gets a caution from this share of the lungs. The airways hold less air.
_MIN_LEFT_OUT_SHARE = 0.05
# A crop that only touches the lungs runs along less than this share of their height or width.
_MIN_CUT_SHARE = 0.5
# Noise above the first level biases the densities. Above the second, the U-Net misses lesions.
_BIASING_NOISE_HU, _HEAVY_NOISE_HU = 40, 80


@dataclass(frozen=True)
class Findings:
    """What a segmenter finds in one scan.

    Attributes:
        lungs: Bool ``(N, H, W)`` on the CPU, lesions included.
        lesions: Likewise.
        left_out: Likewise, the opacities in the chest that are in neither mask.
        involvement: The shares and volumes. The grade is empty if a caution puts it in doubt, and
            the share of a missing lung is NaN.
        densities: Those of :func:`densities`, or none if the scan has no Hounsfield units.
        cautions: Why the findings may be wrong.
    """

    lungs: Tensor
    lesions: Tensor
    left_out: Tensor
    involvement: Involvement
    densities: dict[str, float]
    cautions: tuple[str, ...]


def examine(
    masker: Masker, scan: Scan, field: Field | None = None, cautions: Iterable[str] = ()
) -> Findings:
    """Segment and measure one upright scan, as `covnet segment` does.

    Args:
        masker: The segmenter.
        scan: From `read_scan`, in the segmenter's window.
        field: The scan's field of view, if the caller has found it already.
        cautions: The doubts that reading the scan has raised. The findings include them.

    Raises:
        CovnetError: If no lungs are found.
    """
    field = field or Field.of(scan.slices)
    marks, cautions = masker.mark(scan.slices, field), list(cautions)
    if field.outside is not None:
        cautions.append(Caution.FIELD_CUTS_LUNGS)
    if len(scan.slices) > 1 and _ends_within_lungs(marks.lungs):
        cautions.append(Caution.PART_OF_LUNGS)
    if scan.hu is None:  # Grey levels are taken to span the usual lung window.
        noise = noise_level(scan.slices, marks.lungs) * (LUNG_WINDOW[1] - LUNG_WINDOW[0])
    else:
        noise = noise_level(scan.hu, marks.lungs)
        cautions += _density_cautions(scan, noise)
    if noise > _HEAVY_NOISE_HU:
        cautions.append(Caution.HEAVY_NOISE)
    voxel_ml = None if scan.voxel_volumes is None else scan.voxel_volumes / 1000
    return measure(scan.slices, marks, scan.hu, voxel_ml, cautions)


def measure(
    slices: Tensor, marks: Marks, hu: Tensor | None, voxel_ml: Tensor | None, cautions: list[str]
) -> Findings:
    """Return the findings of slices that are marked already, such as several images of one scan.

    Args:
        slices: ``(N, 1, H, W)`` in [0, 1].
        marks: Their masks.
        hu: Their Hounsfield units, if they have any.
        voxel_ml: The volume of a voxel in each slice, if it is known.
        cautions: The doubts so far.
    """
    cautions, weights = list(cautions), slice_weights(voxel_ml, len(slices))
    lungs, lesions, left_out, airless = (
        column_sums(mask, weights) for mask in (*marks, airless_lesions(slices, marks.lesions))
    )
    # A side that is full of fluid still shows where the other side ends.
    split = midline(marks.lungs | marks.left_out if left_out.any() else marks.lungs)
    involvement = involvement_of_columns(lungs, lesions, split, in_ml=voxel_ml is not None)
    if lies_sideways(marks.lungs):
        involvement = replace(involvement, right_share=np.nan, left_share=np.nan)
        cautions.append(Caution.SIDEWAYS)
    elif not lungs[:split].any():
        involvement = replace(involvement, right_share=np.nan)
        cautions.append(Caution.ONE_LUNG)
    elif not lungs[split:].any():
        involvement = replace(involvement, left_share=np.nan)
        cautions.append(Caution.ONE_LUNG)
    if _is_cut_by_border(marks.lungs):
        cautions.append(Caution.FIELD_CUTS_LUNGS)
    if left_out.sum() > _MIN_LEFT_OUT_SHARE * lungs.sum():
        cautions.append(Caution.OPACITY_LEFT_OUT)
    if air_beside_lungs(slices, marks.lungs) > _MIN_LEFT_OUT_SHARE:
        cautions.append(Caution.AIR_LEFT_OUT)

    # Fluid and airless lung can look alike. The grade must hold whether all of both is lung, or
    # none of it is.
    highest_grade = involvement_of_columns(lungs + left_out, lesions + left_out, split).grade
    aerated_lungs = lungs - airless
    if (
        not aerated_lungs.any()
        or involvement_of_columns(aerated_lungs, lesions - airless, split).grade != highest_grade
    ):
        cautions.append(Caution.AIRLESS_AREAS)
    if WITHOUT_GRADE.intersection(cautions):
        involvement = replace(involvement, grade="")
    measures = {} if hu is None else densities(hu, marks.lungs, marks.lesions, voxel_ml, split)
    return Findings(*marks, involvement, measures, tuple(dict.fromkeys(cautions)))


def _ends_within_lungs(lungs: Tensor) -> bool:
    """Say whether the first or the last slice of a volume still shows open lungs."""
    areas = Tensor([np.count_nonzero(plane) for plane in lungs.numpy()])
    return bool(is_open(areas)[[0, -1]].any())


def _is_cut_by_border(lungs: Tensor) -> bool:
    """Say whether an edge of the image runs through the lungs in any slice."""
    mask = lungs.numpy()
    projection = np.asarray(mask.any(0))
    height, width = projection.any(1).sum(), projection.any(0).sum()
    along_rows, along_columns = mask[:, [0, -1]].sum(2).max(), mask[:, :, [0, -1]].sum(1).max()
    return bool(along_rows > _MIN_CUT_SHARE * width or along_columns > _MIN_CUT_SHARE * height)


def _density_cautions(scan: Scan, noise: float) -> list[str]:
    """Return why the measures of emphysema differ from those of a soft reconstruction in HU."""
    causes = {
        f"noise of about {noise:.0f} HU": noise > _BIASING_NOISE_HU,
        f"the sharp kernel ({scan.sharp_kernel})": bool(scan.sharp_kernel),
        "HU that were estimated from scaled or shifted values": scan.hu_estimated,
        f"a monoenergetic image of {scan.kev or 0:g} keV": scan.kev is not None,
    }
    named = " and ".join(cause for cause, applies in causes.items() if applies)
    return [f"laa950 and perc15_hu are biased by {named}"] if named else []
