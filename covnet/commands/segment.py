"""`covnet segment`."""

from dataclasses import asdict, dataclass, fields
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import NamedTuple, cast

import pandas as pd
import torch
from PIL import Image
from torch import Tensor

from covnet.data.intake import Reading
from covnet.data.items import Item
from covnet.errors import CovnetError
from covnet.imaging import free_name, resize
from covnet.inference.checkpoints import load
from covnet.inference.inputs import for_each_scan, read_chest
from covnet.inference.predictor import needs_of
from covnet.inference.runtime import Runtime
from covnet.segmentation import Involvement, Masker, involvement, overlay
from covnet.storage.atomic import atomic_path
from covnet.storage.run_folder import RunFolder
from covnet.storage.tables import write_csv

_SIDE = 256  # the images of one scan may differ in size


@dataclass(frozen=True)
class Segmentations:
    """What `segment` found.

    Attributes:
        scans: A row per scan, with its lesion share, grade and volumes.
        failures: A message for each input that got no answer.
    """

    scans: pd.DataFrame
    failures: list[str]


class _Marked(NamedTuple):
    """An input's scan and file name, with its measures or, if it is a part of a scan, its masks."""

    scan: Path
    name: str
    found: Involvement | Tensor


def _row(parts: list[_Marked]) -> dict[str, object]:
    scan, name, found = parts[0]
    if isinstance(found, Tensor):
        found = involvement(*torch.cat([cast("Tensor", part.found) for part in parts], 1))
    return {"path": str(scan), **asdict(found), "name": name}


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
        volumes = None if scan.voxel_volumes is None else scan.voxel_volumes / 1000
        shares, name = involvement(lungs, lesions, volumes), free_name(item.source.path, taken)
        scan.write_mask(lungs, folder.path / f"{name}_lungs")
        scan.write_mask(lesions, folder.path / f"{name}_lesions")
        with atomic_path(folder.path / f"{name}_overlay.png") as scratch:
            Image.fromarray(overlay(scan.slices, lungs, lesions)).save(scratch)
        if not item.in_scan_folder:
            return _Marked(item.source.path, name, shares)
        small = resize(torch.stack([lungs, lesions]).float(), (_SIDE, _SIDE)) > 0.5
        return _Marked(item.source.path.parent, name, small)

    read = partial(read_chest, needs=needs_of(model), orientation=orientation, choose=False)
    outcome = for_each_scan(inputs, read, mark)
    rows = [_row(list(own)) for _, own in groupby(outcome.results, lambda marked: marked.scan)]
    columns = ["path", *(field.name for field in fields(Involvement)), "name"]
    scans = pd.DataFrame(rows, columns=columns).round(6)
    if rows:
        write_csv(folder.path / "scans.csv", scans)
    outcome.raise_if_stopped(rows and folder.path)
    return Segmentations(scans, outcome.failures)
