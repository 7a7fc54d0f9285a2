"""`covnet segment`."""

from dataclasses import asdict, dataclass, fields
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import pandas as pd
import torch
from PIL import Image
from torch import Tensor

from covnet.data.intake import SHORT, Reading
from covnet.data.items import Item
from covnet.errors import CovnetError
from covnet.imaging import free_name
from covnet.inference.checkpoints import load
from covnet.inference.inputs import for_each_scan, read_chest
from covnet.inference.predictor import needs_of
from covnet.inference.runtime import Runtime
from covnet.segmentation import Involvement, Masker, involvement, overlay
from covnet.segmentation.measuring.density import DENSITIES, densities
from covnet.segmentation.measuring.fluid import fluid, solid
from covnet.segmentation.measuring.grading import midline
from covnet.storage.atomic import atomic_path
from covnet.storage.run_folder import RunFolder
from covnet.storage.tables import write_csv

_SIDE = 256  # the images of one scan may differ in size


@dataclass(frozen=True)
class Segmentations:
    """What `segment` found.

    Attributes:
        scans: A row per scan, with its lesion share, grade, volumes, densities and cautions.
        failures: A message for each input that got no answer.
    """

    scans: pd.DataFrame
    failures: list[str]


class _Marks(NamedTuple):
    """Slices with their masks, the fluid that was taken out of those, and any HU and volumes."""

    slices: Tensor
    lungs: Tensor
    lesions: Tensor
    fluid: Tensor
    hu: Tensor | None
    voxel_ml: Tensor | None = None

    def shrunk(self) -> "_Marks":
        """Return an image at the size at which a scan's images are joined."""
        rows, columns = (
            torch.linspace(0, n - 1, _SIDE).round().long() for n in self.lungs.shape[1:]
        )
        return _Marks(*(x if x is None else x[..., rows[:, None], columns] for x in self[:5]))  # type: ignore[arg-type]

    def measured(self, cautions: list[str]) -> dict[str, object]:
        """Return a row's measurements, and its cautions with those that the masks raise."""
        slices, lungs, lesions, water, hu, voxel_ml = self
        row, cautions = asdict(involvement(lungs, lesions, voxel_ml)), list(cautions)
        if water.any():
            cautions.append("what is as dense as water was taken for fluid, and left out")
        if (split := midline(lungs)) in (0, lungs.size(2)):
            row["left_share" if split else "right_share"] = float("nan")
            cautions.append("only one aerated lung was found and measured")
        rest = lungs & ~solid(slices, lungs | water)
        if not rest.any() or involvement(rest, lesions, voxel_ml).grade != row["grade"]:
            cautions.append("the grade depends on airless areas, which may be fluid")
            row["grade"] = ""
        if SHORT in cautions:
            row["grade"] = ""
        row |= {} if hu is None else densities(hu, lungs, lesions, voxel_ml)
        return row | {"caution": "; ".join(cautions)}


class _Marked(NamedTuple):
    """An input's scan and file name, with its measures or, if it is a part of a scan, its marks."""

    scan: Path
    name: str
    cautions: list[str]
    found: dict[str, object] | _Marks


def _row(parts: list[_Marked]) -> dict[str, object]:
    scan, name, _, found = parts[0]
    if isinstance(found, _Marks):
        each = zip(*(part.found for part in parts), strict=True)
        joined = (None if any(x is None for x in own) else torch.cat(own) for own in each)
        cautions = dict.fromkeys(text for part in parts for text in part.cautions)
        found = _Marks(*joined).measured(list(cautions))  # type: ignore[arg-type]
    return {"path": str(scan), **found, "name": name}


def segment(
    run: str | Path,
    *inputs: str | Path,
    out: str | Path,
    orientation: str | None = None,
    accelerator: str = "auto",
    precision: str | None = None,
) -> Segmentations:
    """Mark lungs and lesions in images, volumes and DICOM series, and grade each scan.

    Args:
        run: `builtin`, or a U-Net's run or checkpoint.
        *inputs: Files and folders.
        out: A new folder for `NAME_lungs`, `NAME_lesions`, `NAME_overlay.png` and `scans.csv`.
        orientation: The directions of the axes, for volumes whose header states none.
        accelerator: `auto`, `cpu` or `gpu`.
        precision: By default, chosen from the hardware.
    """
    folder = RunFolder(Path(out).expanduser())
    folder.require_empty()
    model = load(run)
    if not isinstance(model, Masker):
        raise CovnetError(f"{run} is a classifier. Give `builtin` or the run of a U-Net.")
    runtime = Runtime.choose(accelerator, precision)
    runtime.place(model)
    taken: set[str] = set()

    def mark(item: Item, found: Reading) -> _Marked:
        scan = found.scan
        with runtime.inference():
            lungs, lesions = model.segment(scan.slices)
        water = torch.zeros_like(lungs) if scan.hu is None else fluid(scan.hu, lungs)
        lungs, lesions = lungs & ~water, lesions & ~water
        volumes = None if scan.voxel_volumes is None else scan.voxel_volumes / 1000
        marks = _Marks(scan.slices, lungs, lesions, water, scan.hu, volumes)
        row, name = marks.measured(found.cautions), free_name(item.source.path, taken)
        scan.write_mask(lungs, folder.path / f"{name}_lungs")
        scan.write_mask(lesions, folder.path / f"{name}_lesions")
        with atomic_path(folder.path / f"{name}_overlay.png") as scratch:
            Image.fromarray(overlay(scan.slices, lungs, lesions)).save(scratch)
        if item.in_scan_folder:
            return _Marked(item.source.path.parent, name, found.cautions, marks.shrunk())
        return _Marked(item.source.path, name, found.cautions, row)

    read = partial(read_chest, needs=needs_of(model), orientation=orientation, choose=False)
    outcome = for_each_scan(inputs, read, mark)
    rows = [_row(list(own)) for _, own in groupby(outcome.results, lambda marked: marked.scan)]
    columns = [
        "path",
        *(field.name for field in fields(Involvement)),
        "name",
        "caution",
        *DENSITIES,
    ]
    scans = pd.DataFrame(rows, columns=columns).round(6)
    if rows:
        write_csv(folder.path / "scans.csv", scans)
    outcome.raise_if_stopped(rows and folder.path)
    return Segmentations(scans, outcome.failures)
