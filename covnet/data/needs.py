"""What a model asks of its data."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from torch import Tensor

from covnet.imaging import LUNG_WINDOW, SLICE_STEP, Canvas, ReadOptions, Scan, lung_window
from covnet.models.masks import MaskFinder
from covnet.segmentation import OpenLungSVM, is_open, learned_lung_area, lung_area

OpenLungs = Literal["builtin", "lung_area", "hog_svm", "all"]
Augment = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
"""Maps (B, 1, S, S) slices and their (B, K, S, S) masks to a random view of both."""


@dataclass(frozen=True)
class Needs:
    """How a dataset is read and batched for one model.

    Attributes:
        classes: A classifier's classes. None asks for the masks that a U-Net learns from.
        canvas: What makes the slices batchable.
        hu_window: The Hounsfield units that become black and white.
        open_lungs: Which slices of a volume count.
        selector: The SVM that chooses them under `hog_svm`. Reading fits it if it is new.
        masks: Finds the masks that the model's batches carry.
        augment: Changes the training batches.
        slice_step: The millimetres between the slices that are taken from a thin-slice volume.
        any_window: Whether a trained model accepts scans that are not in a lung window. For a
            model that is about to learn, it is None and the cohort decides.
    """

    classes: tuple[str, ...] | None
    canvas: Canvas = field(default_factory=Canvas)
    hu_window: tuple[int, int] = LUNG_WINDOW
    open_lungs: OpenLungs = "all"
    selector: OpenLungSVM | None = None
    masks: MaskFinder | None = None
    augment: Augment | None = None
    slice_step: float = SLICE_STEP
    any_window: bool | None = None

    @property
    def step(self) -> float:
        """The step that applies, which is 0 where all slices count."""
        return 0.0 if self.open_lungs == "all" else float(self.slice_step)


def open_by_area(volume: Tensor, rule: OpenLungs) -> Tensor:
    """Say which slices have at least half the lung area of the best. `hog_svm` learns from this."""
    learned = rule in ("builtin", "all")
    return is_open(learned_lung_area(volume) if learned else lung_area(volume))


def in_lung_window(scan: Scan, reading: ReadOptions) -> Tensor:
    """Return a scan's slices as the rules for lungs expect them, whatever window it was read in."""
    return scan.slices if scan.hu is None or reading.window == LUNG_WINDOW else lung_window(scan.hu)
