"""`covnet predict`."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from covnet import ranks
from covnet.errors import CovnetError
from covnet.evaluation.decision import Decision, slice_table
from covnet.evaluation.metrics import probability_columns
from covnet.imaging import Scan, Source
from covnet.models.branch import Extractors
from covnet.storage.tables import write_csv
from covnet.training.hardware import start
from covnet.training.trained import Predictor
from covnet.workflows.inputs import for_each_scan
from covnet.workflows.loading import load
from covnet.workflows.saliency_folder import SaliencyFolder

_BATCH = {"cpu": 4, "cuda": 32}
_EXPLAINED = 4
_SLICE_COLUMNS = ["path", "slice", "scan", "pooled"]
_SCAN_COLUMNS = ["scan", "slices"]


@dataclass(frozen=True)
class Predictions:
    """What `predict` found.

    Attributes:
        slices: A row per slice. `pooled` says whether it counts towards its scan's answer.
        scans: A row per scan.
        failures: A message for each input that got no answer.
        positive: The positive class of a binary model.
    """

    slices: pd.DataFrame
    scans: pd.DataFrame
    failures: list[str]
    positive: str | None


def scans_path(out: Path) -> Path:
    """Return where the scan table goes, beside the slice table."""
    return out.with_name(f"{out.stem}_scans.csv")


def predict(
    run: str | Path,
    *inputs: str | Path,
    out: str | Path | None = None,
    folder_scans: bool = False,
    saliency: str | Path | None = None,
    accelerator: str = "auto",
    precision: str | None = None,
    extractors: Extractors = {},
) -> Predictions:
    """Classify pictures, NIfTI volumes and DICOM series.

    Args:
        run: A run, a checkpoint, or a cross-validation, whose folds are averaged.
        *inputs: Files and folders.
        out: The CSV for the slices. The scans go beside it, in `<name>_scans.csv`.
        folder_scans: Take the pictures in one folder as one scan, not each as its own.
        saliency: A new folder for `shares.csv` and saliency maps: of each picture, and of the
            four slices of a volume that speak most for its answer.
        accelerator: `auto`, `cpu` or `gpu`.
        precision: By default, chosen from the hardware.
        extractors: Your own extractor classes, by the name that a branch gives.
    """
    if out is not None:
        _check_replaceable(Path(out), _SLICE_COLUMNS)
        _check_replaceable(scans_path(Path(out)), _SCAN_COLUMNS)
    maps = None if saliency is None else SaliencyFolder(Path(saliency).expanduser())
    model = load(run, extractors)
    if not isinstance(model, Predictor):
        raise CovnetError(f"{run} is a U-Net. Use `covnet segment` with it.")
    runtime = start({"accelerator": accelerator, "precision": precision, "devices": 1})
    runtime.place(model)

    def classify(source: Source, scan: Scan) -> pd.DataFrame:
        is_picture = source.kind == "picture"
        with runtime.inference():
            pooled = (
                [True] * len(scan.slices) if is_picture else model.open_slices(scan.slices).tolist()
            )
            if not any(pooled):
                raise CovnetError("No slice shows open lungs.")
            parts = scan.slices.split(_BATCH[runtime.device.type])
            batches = ranks.progress(parts, source.path.name, "batch")
            logits = torch.cat([model(batch.to(runtime.device)).cpu() for batch in batches])
        if not logits.isfinite().all():
            raise CovnetError("The model's output is not finite. Try --precision=32-true.")
        name = source.path.parent if is_picture and folder_scans else source.path
        rows = (str(source.path), np.arange(len(logits)), str(name), pooled)
        table = pd.DataFrame(dict(zip(_SLICE_COLUMNS, rows, strict=True)))
        table = slice_table(table, logits.softmax(1).numpy(), model.classes)
        if maps is not None:
            answer = _scan_table(table, model)["predicted"].item()
            telling = table[table["pooled"]].nlargest(_EXPLAINED, f"p_{answer}")["slice"]
            maps.add(source, {i: model.explain(scan.slices[i], answer) for i in sorted(telling)})
        return table

    tables, failures = for_each_scan(inputs, classify, "Predicting")
    answers = ["predicted", *probability_columns(model.classes)]
    slices = (
        pd.concat(tables, ignore_index=True)
        if tables
        else pd.DataFrame(columns=_SLICE_COLUMNS + answers)
    )
    scans = _scan_table(slices, model).reindex(columns=_SCAN_COLUMNS + answers)
    if maps is not None:
        maps.write_shares()
    if out is not None:
        write_csv(Path(out), slices)
        write_csv(scans_path(Path(out)), scans)
    return Predictions(
        slices, scans, failures, model.classes[1] if len(model.classes) == 2 else None
    )


def _scan_table(slices: pd.DataFrame, model: Predictor) -> pd.DataFrame:
    if slices.empty:
        return pd.DataFrame()
    pooled = slices[slices["pooled"]]
    scans = model.decision.scan_table(pooled, model.classes)
    # The threshold was chosen for pooled slices, so a lone picture keeps its own answer.
    lone = scans["scan"].map(slices["scan"].value_counts()) == 1
    return scans.mask(lone, Decision().scan_table(pooled, model.classes), axis=0)


def _check_replaceable(path: Path, columns: list[str]) -> None:
    """Let earlier predictions be replaced, and no other file."""
    if path.is_dir():
        raise CovnetError(f"{path} is a folder. Give --out a file name, such as predictions.csv.")
    if path.is_file() and path.stat().st_size:
        with path.open("rb") as file:
            if not file.readline(200).startswith(",".join(columns).encode()):
                raise CovnetError(
                    f"{path} exists and was not made by predict. Choose another --out."
                )
