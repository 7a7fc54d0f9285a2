"""The one way from a scan to the slices that count: read, screen and choose."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple, TypeVar

import torch
from torch import Tensor

from covnet.data.given_masks import is_mask, read_masks
from covnet.data.items import Item, fault
from covnet.errors import CovnetError, is_out_of_memory
from covnet.imaging import (
    LUNG_WINDOW,
    SLICE_STEP,
    Canvas,
    ReadOptions,
    Scan,
    lung_window,
    read_scan,
    read_thinned,
)
from covnet.imaging.thinning import positions_in, thinned
from covnet.process.workers import MORE_MEMORY
from covnet.segmentation import BUILTIN_VERSION, Caution, Unsuitable, is_open, lung_area
from covnet.segmentation.inference.builtin import Survey
from covnet.segmentation.inference.field import Field
from covnet.segmentation.inference.weights_file import builtin_weights

T = TypeVar("T")
OpenLungs = Literal["builtin", "lung_area", "hog_svm", "all"]

A_MASK = "It is a mask, not CT."
_TURNED = "Its anatomy contradicts the orientation that its header or you gave. Correct that."
# A volume is too short for whole lungs if it is below both lengths. The second suits an infant.
_MIN_LENGTH_MM, _MIN_LENGTH_OVER_WIDTH = 80, 0.25
_IMAGES_PER_VOLUME = 50
_EFFORT_PER_WORKER = 32
_LONG_EFFORT = 2000


@dataclass(frozen=True)
class Intake:
    """The rules by which a model takes in scans, both in training and in inference.

    Attributes:
        canvas: What makes the slices batchable.
        hu_window: The Hounsfield units that become black and white.
        open_lungs: Which slices of a volume count.
        slice_step: The millimetres between the slices that are taken from a thin-slice volume.
        any_window: Whether it accepts scans that are not in a lung window. For a model that is
            about to learn, it is None and the cohort decides.
        usual_field: Whether a very wide field of view is cropped to the body, and the padding of a
            round one that cuts the lungs is filled.
        segmenter_version: The version of the built-in weights that screen a scan and choose its
            open slices. A model keeps the one that it was trained with, so that its answers do
            not change.
    """

    canvas: Canvas = field(default_factory=Canvas)
    hu_window: tuple[int, int] = LUNG_WINDOW
    open_lungs: OpenLungs = "builtin"
    slice_step: float = SLICE_STEP
    any_window: bool | None = None
    usual_field: bool = True
    segmenter_version: int = BUILTIN_VERSION

    @property
    def step(self) -> float:
        """The step that applies, which is 0 where all slices count."""
        return 0.0 if self.open_lungs == "all" else float(self.slice_step)

    def refusal(self, oddity: str | None, is_open: Sequence[bool]) -> str | None:
        """Return why a scan gets no answer, or None, from the `oddity` and `open` of a reading."""
        if oddity and not (oddity == Unsuitable.OTHER_WINDOW and self.any_window is not False):
            return oddity
        return None if any(is_open) or self.open_lungs == "all" else Unsuitable.NO_LUNGS


class Reading(NamedTuple):
    """Some slices of an item.

    Attributes:
        scan: The slices.
        positions: Their places in the whole scan. The range stops at that scan's length.
        masks: The masks that came with the item, on those slices, if they were asked for.
        oddity: Why it is not an axial chest CT in a lung window, if it was screened.
        stepped: Which of the slices lie on the model's step.
        open: Which of those have at least half the lung area of the best. A loose image has.
        cautions: Why an answer would be doubtful, although the scan is a chest CT.
        field: The field of view of `scan`, unless it has been applied to the slices already.
    """

    scan: Scan
    positions: range
    masks: dict[str, Tensor]
    oddity: str | None
    stepped: slice
    open: list[bool]
    cautions: list[str]
    field: Field | None = None


def take(
    item: Item,
    intake: Intake,
    reading: ReadOptions,
    *,
    masks: bool,
    every_slice: bool = False,
    choose: bool = True,
) -> Reading:
    """Read an item for a model. Every command does so here.

    Args:
        item: The scan.
        intake: The model's rules.
        reading: How files become slices, in the model's window.
        masks: Also read the masks that came with it.
        every_slice: Also keep the slices between the steps.
        choose: Look for the open lungs. Otherwise all slices count as open.
    """
    step, given_masks = 0 if every_slice else intake.step, {}
    if masks and (item.lungs or item.lesions):
        scan = read_scan(item.source, reading)
        positions = positions_in(scan, step)
        given_masks = {kind: mask[list(positions)] for kind, mask in read_masks(item, scan).items()}
        scan = thinned(scan, positions)
    else:
        scan, positions = read_thinned(item.source, reading, step)
    on_step = positions_in(scan, intake.step if every_slice else 0)
    stepped = slice(on_step.start, None, on_step.step)
    # The rules for lungs expect a lung window, whatever window the model reads in.
    other_window_hu = None if reading.window == LUNG_WINDOW else scan.hu
    slices = (scan.slices if other_window_hu is None else lung_window(other_window_hu))[stepped]
    survey = Survey(slices, builtin_weights(intake.segmenter_version))
    view = survey.field
    oddity, cautions = _screened(scan, survey) if item.screened else (None, [])
    if view.outside is not None:
        cautions.append(Caution.FIELD_CUTS_LUNGS)
    if item.screened and positions.stop > 1 and _is_short(scan, view):
        cautions.append(Caution.PART_OF_LUNGS)
    if not choose or item.source.kind == "image":
        areas = torch.ones(len(slices))
    elif intake.open_lungs in ("builtin", "all"):
        areas = survey.lung_areas()
    else:  # `hog_svm` learns from the rule of lung area, so it needs these areas too.
        areas = lung_area(slices)
    if intake.usual_field:
        scan = replace(scan, slices=view.show(scan.slices), hu=None)
        given_masks = {kind: view.crop(mask) for kind, mask in given_masks.items()}
    # A field holds a grey level of the lung window, so it does not fit slices in another window.
    unused_view = None if intake.usual_field or other_window_hu is not None else view
    open_slices = is_open(areas).tolist()
    return Reading(
        scan, positions, given_masks, oddity, stepped, open_slices, cautions, unused_view
    )


def _is_short(scan: Scan, view: Field) -> bool:
    """Say whether a volume is too short to hold whole lungs."""
    if scan.spacing is None:
        return False
    slice_mm, _, column_mm = scan.spacing
    width_mm = column_mm * view.crop(scan.slices).size(3)
    return slice_mm * len(scan.slices) < min(_MIN_LENGTH_MM, _MIN_LENGTH_OVER_WIDTH * width_mm)


def _screened(scan: Scan, survey: Survey) -> tuple[str | None, list[str]]:
    """Return why a scan is no upright chest CT in a lung window, or else any cautions."""
    slices, length = survey.slices, scan.spacing and scan.spacing[0] * len(scan.slices)
    if oddity := A_MASK if is_mask(slices) else survey.unsuitable(length):
        return oddity, []
    if scan.kind == "image":
        return None, []
    from covnet.imaging.volumes.anatomy import DARK_GREY, possible_orientations

    possible = possible_orientations(slices[:, 0].numpy(), DARK_GREY)
    if not any(code[1] == "P" and code[0] in "SI" for code in possible):
        return _TURNED, []
    doubts = {"I": Caution.HEAD_AND_FEET, "L": Caution.LEFT_AND_RIGHT}
    return None, [caution for letter, caution in doubts.items() if letter not in "".join(possible)]


@contextmanager
def naming(item: Item) -> Iterator[None]:
    """Turn a failure of the work on an item into an error that names its file."""
    try:
        yield
    except Exception as error:
        if isinstance(error, CovnetError):
            reason = str(error)
        elif is_out_of_memory(error):
            reason = f"There is not enough memory for it. {MORE_MEMORY}"
        elif isinstance(error, RuntimeError | OSError | ValueError):
            reason = f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
        else:
            raise
        raise CovnetError(fault(item.source.path, reason)) from error


def attempt(item: Item, work: Callable[[], T]) -> T | str:
    """Return the result of the work on an item, or a message on why there is none."""
    try:
        with naming(item):
            return work()
    except CovnetError as error:
        return str(error)


def effort(items: Sequence[Item]) -> int:
    """Return about how many slices a model will get from some items, without reading them."""
    return sum(1 if item.source.kind == "image" else _IMAGES_PER_VOLUME for item in items)


def is_long(items: Sequence[Item]) -> bool:
    """Say whether working through some items takes minutes."""
    return effort(items) >= _LONG_EFFORT


def workers_for(items: Sequence[Item]) -> int:
    """Return how many reading processes some items are worth."""
    return min(-(-effort(items) // _EFFORT_PER_WORKER), len(items))
