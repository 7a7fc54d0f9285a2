"""`covnet segment`."""

from dataclasses import asdict, dataclass, fields
from pathlib import Path

import pandas as pd
from PIL import Image

from covnet.errors import CovnetError
from covnet.imaging import Scan, Source, free_name
from covnet.segmentation import Involvement, involvement, overlay
from covnet.storage.atomic import atomic_path
from covnet.storage.tables import write_csv
from covnet.training.hardware import start
from covnet.training.run_folder import RunFolder
from covnet.training.trained import Masker
from covnet.workflows.inputs import for_each_scan
from covnet.workflows.loading import load


@dataclass(frozen=True)
class Segmentations:
    """What `segment` found.

    Attributes:
        scans: A row per scan, with its lesion share and grade.
        failures: A message for each input that got no answer.
    """

    scans: pd.DataFrame
    failures: list[str]


def segment(
    run: str | Path,
    *inputs: str | Path,
    out: str | Path,
    accelerator: str = "auto",
    precision: str | None = None,
) -> Segmentations:
    """Mark lungs and lesions in pictures, NIfTI volumes and DICOM series, and grade each scan.

    Args:
        run: A U-Net's run or checkpoint.
        *inputs: Files and folders.
        out: A new folder for `NAME_lungs`, `NAME_lesions`, `NAME_overlay.png` and `scans.csv`.
        accelerator: `auto`, `cpu` or `gpu`.
        precision: By default, chosen from the hardware.
    """
    folder = RunFolder(Path(out).expanduser())
    folder.require_empty()
    model = load(run)
    if not isinstance(model, Masker):
        raise CovnetError(f"{run} is a classifier. Train a U-Net with --config unet_resnet18.yaml.")
    runtime = start({"accelerator": accelerator, "precision": precision, "devices": 1})
    runtime.place(model)
    taken: set[str] = set()

    def mark(source: Source, scan: Scan) -> dict[str, object]:
        with runtime.inference():
            lungs, lesions = model.segment(scan.slices)
        shares = involvement(lungs, lesions)
        name = free_name(source.path, taken)
        scan.write_mask(lungs, folder.path / f"{name}_lungs")
        scan.write_mask(lesions, folder.path / f"{name}_lesions")
        with atomic_path(folder.path / f"{name}_overlay.png") as scratch:
            Image.fromarray(overlay(scan.slices, lungs, lesions)).save(scratch)
        return {"path": str(source.path), **asdict(shares), "name": name}

    rows, failures = for_each_scan(inputs, mark, "Segmenting")
    columns = ["path", *(field.name for field in fields(Involvement)), "name"]
    scans = pd.DataFrame(rows, columns=columns).round(6)
    if rows:
        write_csv(folder.path / "scans.csv", scans)
    return Segmentations(scans, failures)
