"""`covnet predict`."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from covnet.data.given_masks import read_masks
from covnet.data.items import Item
from covnet.data.needs import in_lung_window
from covnet.errors import CovnetError
from covnet.evaluation.summary import track_record
from covnet.imaging import ReadOptions, Scan
from covnet.inference import loop
from covnet.inference.cautions import Evidence
from covnet.inference.checkpoints import load
from covnet.inference.inputs import for_each_scan
from covnet.inference.predictor import Predictor
from covnet.inference.runtime import Runtime
from covnet.inference.table import probability_columns, with_attention
from covnet.models.branch import Extractors
from covnet.storage.run_folder import RunFolder
from covnet.storage.tables import write_csv
from covnet.workflows.saliency_folder import SaliencyFolder

_EXPLAINED = 4
_SLICE_COLUMNS = ["path", "slice", "scan", "pooled"]
_SCAN_COLUMNS = ["scan", "slices"]


@dataclass(frozen=True)
class Predictions:
    """What `predict` found.

    Attributes:
        slices: A row per slice. `pooled` says whether it counts towards its scan's answer, and
            under a head of that kind `attention` says how much.
        scans: A row per scan. `caution` is empty, or says why the answer is doubtful.
        failures: A message for each input that got no answer.
        positive: The positive class of a binary model.
        track_record: The model's own test results, in a sentence or two.
    """

    slices: pd.DataFrame
    scans: pd.DataFrame
    failures: list[str]
    positive: str | None
    track_record: str


def scans_path(out: Path) -> Path:
    """Return where the scan table goes, beside the slice table."""
    return out.with_name(f"{out.stem}_scans.csv")


def predict(
    run: str | Path,
    *inputs: str | Path,
    out: str | Path | None = None,
    folder_scans: bool = False,
    saliency: str | Path | None = None,
    orientation: str | None = None,
    accelerator: str = "auto",
    precision: str | None = None,
    extractors: Extractors = {},
) -> Predictions:
    """Classify images, volumes and DICOM series. Ctrl-C keeps the scans that are done.

    Args:
        run: A run, a checkpoint, or a cross-validation, whose folds are averaged.
        *inputs: Files and folders, and at most one table, which lists them or has their columns.
        out: The CSV for the slices. The scans go beside it, in `<name>_scans.csv`.
        folder_scans: Take the images in one folder as one scan, not each as its own.
        saliency: A new folder for `shares.csv` and saliency maps: of each image, and of the four
            slices of a volume that speak most for its answer.
        orientation: The directions of the axes, for volumes whose header states none.
        accelerator: `auto`, `cpu` or `gpu`.
        precision: By default, chosen from the hardware.
        extractors: Your own extractor classes, by the name that a branch gives.
    """
    table_path = None if out is None else Path(out).expanduser()
    if table_path is not None:
        _check_replaceable(table_path, inputs)
    maps = None if saliency is None else SaliencyFolder(Path(saliency).expanduser())
    if not isinstance(model := load(run, extractors), Predictor):
        raise CovnetError(f"{run} is a U-Net. Use `covnet segment` with it.")
    runtime, reading = (
        Runtime.choose(accelerator, precision),
        ReadOptions(model.hu_window, orientation),
    )
    runtime.place(model)

    def classify(item: Item, scan: Scan) -> tuple[pd.DataFrame, Evidence]:
        path, is_image = item.source.path, item.source.kind == "picture"
        counted = np.ones(len(scan.slices), bool)
        if not is_image:
            counted = model.open_slices(scan.slices, in_lung_window(scan, reading)).numpy()
        if not counted.any():
            raise CovnetError("No slice shows open lungs.")
        given = read_masks(item, scan) if model.network.masks.given else {}
        batches = loop.scan_batches(model, scan.slices, given, item.columns, runtime)
        each = loop.by_row([loop.answer(model, batches, runtime)])[1]
        name = path.parent if is_image and folder_scans else path
        rows = (str(path), np.arange(len(each)), str(name), counted)
        table = pd.DataFrame(dict(zip(_SLICE_COLUMNS, rows, strict=True)))
        answers = each.mean(1)
        answers[~counted, -1] = -np.inf
        table = model.table(table, answers).assign(score=answers[:, -1])
        if maps is not None:
            answer = model.decision.scan_table(table[counted], model.classes)["predicted"].item()
            by = "attention" if "attention" in table else f"p_{answer}"
            telling = sorted(table[counted].nlargest(_EXPLAINED, by)["slice"])
            values = {name: np.array([text]) for name, text in item.columns.items()}
            own = {at: {kind: mask[at, None] for kind, mask in given.items()} for at in telling}
            maps.add(
                item.source,
                {at: model.explain(scan.slices[at], answer, own[at], values) for at in telling},
            )
        return table, Evidence.of(model, scan.slices, each, counted)

    any_window = model.familiar is not None and model.familiar.odd_window
    columns = [name for encoder in model.network.clinical.values() for name in encoder.columns]
    outcome = for_each_scan(inputs, classify, reading, any_window=any_window, columns=columns)
    slices, scans = _tables(outcome.results, model)
    if maps is not None:
        maps.write_shares()
    # Without one answer, earlier predictions stay as they are.
    if table_path is not None and outcome.results:
        write_csv(table_path, slices)
        write_csv(scans_path(table_path), scans)
    outcome.raise_if_stopped(outcome.results and table_path)
    positive = model.classes[1] if len(model.classes) == 2 else None
    return Predictions(slices, scans, outcome.failures, positive, _track_record(Path(run)))


def _tables(
    found: list[tuple[pd.DataFrame, Evidence]], model: Predictor
) -> tuple[pd.DataFrame, pd.DataFrame]:
    answers = ["predicted", *probability_columns(model.classes)]
    scan_columns = [*_SCAN_COLUMNS, *answers, "caution"]
    if not found:
        return pd.DataFrame(columns=_SLICE_COLUMNS + answers), pd.DataFrame(columns=scan_columns)
    slices = pd.concat([table for table, _ in found], ignore_index=True)
    scores = slices.pop("score").to_numpy()
    if "attention" in slices:  # a folder's images share their scan's attention
        slices = with_attention(slices, scores)
    evidence: dict[str, list[Evidence]] = {}
    for table, own in found:
        evidence.setdefault(table["scan"][0], []).append(own)
    scans = model.decision.scan_table(slices[slices["pooled"]], model.classes)
    cautions = [Evidence.caution(model, evidence[name]) for name in scans["scan"]]
    scans = scans.assign(caution=cautions)[scan_columns]
    if "attention" in slices:
        top = slices.loc[slices.groupby("scan")["attention"].idxmax()].set_index("scan")
        named = (
            top["path"]
            .map(lambda path: Path(path).name)
            .where(top["path"] != top.index, top["slice"])
        )
        scans.insert(len(scan_columns) - 1, "deciding_slice", scans["scan"].map(named))
    return slices, scans


def _track_record(run: Path) -> str:
    folder = RunFolder.around(run.expanduser())
    if folder is None or not folder.results.metrics.exists():
        return "No test results came with this model."
    return track_record(json.loads(folder.results.metrics.read_text(encoding="utf-8")))


def _check_replaceable(out: Path, inputs: tuple[str | Path, ...]) -> None:
    """Let earlier predictions be replaced, but no other file, and not because of a typing error."""
    for path, columns in ((out, _SLICE_COLUMNS), (scans_path(out), _SCAN_COLUMNS)):
        if path.is_dir():
            raise CovnetError(
                f"{path} is a folder. Give --out a file name, such as predictions.csv."
            )
        if not (path.is_file() and path.stat().st_size):
            continue
        with path.open("rb") as file:
            if not file.readline(200).startswith(",".join(columns).encode()):
                raise CovnetError(
                    f"{path} exists and was not made by predict. Choose another --out."
                )
        if missing := [str(each) for each in inputs if not Path(each).expanduser().exists()]:
            raise CovnetError(
                f"There is no such file or folder: {', '.join(missing)}. Check the path. The "
                f"earlier predictions in {out} were left as they are."
            )
