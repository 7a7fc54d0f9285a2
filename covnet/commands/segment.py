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

from covnet.data.intake import Reading
from covnet.data.items import Item
from covnet.errors import CovnetError
from covnet.imaging import Scan, free_name
from covnet.inference.checkpoints import load
from covnet.inference.inputs import for_each_scan, read_chest
from covnet.inference.predictor import needs_of
from covnet.inference.runtime import Runtime
from covnet.segmentation import Findings, Involvement, Masker, examine, overlay
from covnet.segmentation.inference.masker import Marks
from covnet.segmentation.measuring.density import DENSITIES
from covnet.segmentation.measuring.findings import measure
from covnet.storage.atomic import atomic_path
from covnet.storage.run_folder import RunFolder
from covnet.storage.tables import write_csv

_JOINED_SIDE = 256  # The images of one scan may differ in size, so they are joined at this one.


@dataclass(frozen=True)
class Segmentations:
    """What `segment` found.

    Attributes:
        scans: A row per scan, with its lesion share, grade, volumes, densities and cautions.
        failures: A message for each input that got no answer.
    """

    scans: pd.DataFrame
    failures: list[str]


class _ImageOfScan(NamedTuple):
    """One of several images that make up a scan, at the size at which they are joined."""

    slices: Tensor
    marks: Marks
    hu: Tensor | None
    cautions: list[str]

    @classmethod
    def of(cls, reading: Reading, findings: Findings) -> "_ImageOfScan":
        """Resample an image and its masks to the nearest pixels."""
        scan = reading.scan
        rows, columns = (
            torch.linspace(0, side - 1, _JOINED_SIDE).round().long()
            for side in scan.slices.shape[2:]
        )
        pixels = (..., rows[:, None], columns)
        marks = Marks(findings.lungs[pixels], findings.lesions[pixels], findings.left_out[pixels])
        hu = None if scan.hu is None else scan.hu[pixels]
        return cls(scan.slices[pixels], marks, hu, reading.cautions)


class _Segmented(NamedTuple):
    """One input: its scan, the name of its files, and either its columns or its part of a scan."""

    scan: Path
    name: str
    content: dict[str, object] | _ImageOfScan


def _columns(findings: Findings) -> dict[str, object]:
    caution = "; ".join(findings.cautions)
    return {**asdict(findings.involvement), "caution": caution, **findings.densities}


def _measure_together(images: list[_ImageOfScan]) -> Findings:
    slices = torch.cat([image.slices for image in images])
    marks = Marks(*map(torch.cat, zip(*(image.marks for image in images), strict=True)))
    known_hu = [image.hu for image in images if image.hu is not None]
    hu = torch.cat(known_hu) if len(known_hu) == len(images) else None
    return measure(slices, marks, hu, None, [text for image in images for text in image.cautions])


def _row(inputs_of_scan: list[_Segmented]) -> dict[str, object]:
    scan, name, content = inputs_of_scan[0]
    if isinstance(content, _ImageOfScan):
        images = [part.content for part in inputs_of_scan if isinstance(part.content, _ImageOfScan)]
        content = _columns(_measure_together(images))
    return {"path": str(scan), "name": name, **content}


def _write_masks(scan: Scan, findings: Findings, folder: Path, name: str) -> None:
    scan.write_mask(findings.lungs, folder / f"{name}_lungs")
    scan.write_mask(findings.lesions, folder / f"{name}_lesions")
    sheet = Image.fromarray(overlay(scan.slices, findings.lungs, findings.lesions))
    with atomic_path(folder / f"{name}_overlay.png") as scratch:
        sheet.save(scratch, compress_level=1)  # The default level takes four times as long.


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
    used_names: set[str] = set()

    def segment_input(item: Item, reading: Reading) -> _Segmented:
        with runtime.inference():
            findings = examine(model, reading.scan, reading.field, reading.cautions)
        path = item.source.path
        name = free_name(path, used_names)
        _write_masks(reading.scan, findings, folder.path, name)
        if item.in_scan_folder:
            return _Segmented(path.parent, name, _ImageOfScan.of(reading, findings))
        return _Segmented(path, name, _columns(findings))

    read = partial(read_chest, needs=needs_of(model), orientation=orientation, choose=False)
    outcome = for_each_scan(inputs, read, segment_input)
    rows = [_row(list(parts)) for _, parts in groupby(outcome.results, lambda part: part.scan)]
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
