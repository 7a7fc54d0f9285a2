"""A scan in memory, with the way back to the grid that it came from."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from covnet.errors import CovnetError
from covnet.imaging.options import ReadOptions
from covnet.imaging.source import Kind
from covnet.imaging.units import Units
from covnet.imaging.window import LUNG_WINDOW, window_hu_
from covnet.storage.atomic import atomic_path


class Grid(Protocol):
    """How an input stores its pixels."""

    @property
    def suffix(self) -> str:
        """The ending of a mask's file name."""

    def save(self, mask: NDArray[np.uint8], path: Path) -> None:
        """Write an (N, H, W) mask of zeros and ones as the input is laid out."""


@dataclass(frozen=True, eq=False)
class Scan:
    """Axial slices: head first, front up, the patient's right on the left.

    Attributes:
        kind: The format that it was read from.
        slices: (N, 1, H, W) float32 in [0, 1], in the window of the `ReadOptions`.
            From `read_hounsfield` it is a meta tensor, which has a shape and no values.
        hu: The same voxels as int16 Hounsfield units; None if the source was already windowed.
            From `read_hounsfield` they are float32.
        spacing: Millimetres between slices, rows and columns; None if the source does not say.
            Between uneven slices it is the mean.
        grid: The input's own layout.
        voxel_volumes: (N,) float64, the mm³ that one voxel of each slice stands for, from the
            slices' true positions; None where `spacing` is.
        notes: Short sentences on what the reader decided or noticed.
        in_hu: Whether `slices` were windowed from HU. It stays True if `hu` is dropped.
        hu_estimated: Whether the values were scaled or shifted, so that their HU come from the
            peaks of air and soft tissue.
        sharp_kernel: The name of a DICOM series' lung or bone kernel, such as `B70F`, or `unnamed`
            for a series that was chosen for its sharper pixels. It is empty for other kernels.
        kev: The energy of a virtual monoenergetic image whose HU differ from conventional ones.
    """

    kind: Kind
    slices: Tensor = field(repr=False)
    hu: Tensor | None = field(repr=False)
    spacing: tuple[float, float, float] | None
    grid: Grid = field(repr=False)
    voxel_volumes: Tensor | None = field(default=None, repr=False)
    notes: tuple[str, ...] = ()
    in_hu: bool = False
    hu_estimated: bool = False
    sharp_kernel: str = ""
    kev: float | None = None

    def write_mask(self, mask: Tensor | NDArray[np.bool_], stem: Path) -> Path:
        """Write a mask atomically on the input's own grid, with none of its header's text.

        Args:
            mask: Booleans of shape (N, H, W), oriented like `slices`.
            stem: The path to write, less `.png` for an image or `.nii.gz` for a volume.

        Returns:
            The path written.
        """
        path = stem.with_name(stem.name + self.grid.suffix)
        array = mask.numpy(force=True) if isinstance(mask, torch.Tensor) else mask
        shape = tuple(self.slices[:, 0].shape)
        if array.shape != shape or array.dtype != np.bool_:
            raise CovnetError(
                f"Cannot write {path}: the mask is {array.dtype} of shape {array.shape}. "
                f"Pass booleans of the scan's shape, {shape}."
            )
        with atomic_path(path) as scratch:
            self.grid.save(array.view(np.uint8), scratch)
        return path


def scan_of(
    kind: Kind,
    values: NDArray[np.float32],
    units: Units,
    grid: Grid,
    options: ReadOptions,
    *,
    exact: bool = False,
) -> Scan:
    """Return (N, H, W) values as a scan without a spacing. They are windowed in place.

    Args:
        kind: Their format.
        values: HU or grey levels.
        units: Which of the two they are.
        grid: The input's own layout.
        options: The window.
        exact: Keep the HU as float32, neither rounded nor clipped, and make no windowed slices.
    """
    slices, hu, notes = torch.from_numpy(values)[:, None], None, units.notes
    if units.hu and exact:
        slices, hu = slices.to("meta"), slices
    elif units.hu:
        hu = window_hu_(slices, options.window)
    elif options.window != LUNG_WINDOW:
        notes += ("It holds grey levels, so it keeps its own window.",)
    return Scan(
        kind, slices, hu, None, grid, notes=notes, in_hu=units.hu, hu_estimated=units.estimated
    )
