"""`covnet predict`."""

import csv
import json
import re
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from covnet.commands.saliency_folder import SaliencyFolder
from covnet.data.intake import Reading
from covnet.data.items import Item
from covnet.errors import CovnetError
from covnet.evaluation.summary import track_record
from covnet.inference import loop
from covnet.inference.cautions import Evidence
from covnet.inference.checkpoints import load
from covnet.inference.inputs import for_each_scan, read_chest
from covnet.inference.predictor import Predictor, needs_of
from covnet.inference.runtime import Runtime
from covnet.inference.table import probability_columns, with_attention
from covnet.models.clinical import value_cautions
from covnet.storage.ownership import run_of
from covnet.storage.run_folder import RunFolder
from covnet.storage.tables import write_csv

_EXPLAINED = 4
_SLICE_COLUMNS = ["path", "slice", "scan", "pooled"]
_SCAN_COLUMNS = ["scan", "slices"]
_ANSWERS = re.compile("predicted|p_.+|attention|deciding_slice|caution")
_LONGEST_HEADER = 2**16


@dataclass(frozen=True)
class Predictions:
    """What `predict` found.

    Attributes:
        slices: A row per slice. `pooled` says whether it counts towards its scan's answer, and
            under a head of that kind `attention` says how much. A slice that does not count has
            no probabilities, unless `all_slices` was set.
        scans: A row per scan. `caution` is empty, or says why the answer is doubtful.
        failures: A message for each input that got no answer.
        positive: The positive class of a binary model.
        track_record: The model's own test results, in a sentence or two.
        threshold: The probability of the positive class above which a scan is called positive.
    """

    slices: pd.DataFrame
    scans: pd.DataFrame
    failures: list[str]
    positive: str | None
    track_record: str
    threshold: float | None = None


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
    all_slices: bool = False,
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
        all_slices: Also score the slices of a volume that do not count towards its answer.

    Example:
        Classify a volume and a folder of DICOM files with the run in the folder `RUN`.

        >>> import covnet
        >>> result = covnet.predict("RUN", "scan.nii.gz", "export/")  # doctest: +SKIP
        >>> list(result.scans.columns)  # doctest: +SKIP
        ['scan', 'slices', 'predicted', 'p_non-covid', 'p_covid', 'caution']
        >>> len(result.scans), result.failures  # doctest: +SKIP
        (2, [])
    """
    table_path = None if out is None else Path(out).expanduser()
    if table_path is not None:
        _check_replaceable(table_path, inputs)
    maps = None if saliency is None else SaliencyFolder(Path(saliency).expanduser())
    if not isinstance(model := load(run), Predictor):
        raise CovnetError(f"{run} is a U-Net. Use `covnet segment` with it.")
    runtime = Runtime.choose(accelerator, precision)
    runtime.place(model)
    options: dict[str, Any] = {
        "every_slice": all_slices,
        "choose": model.intake.open_lungs != "all",
    }
    read = partial(read_chest, needs=needs_of(model), orientation=orientation, **options)

    def classify(item: Item, reading: Reading) -> tuple[pd.DataFrame, Evidence]:
        path, slices, chosen = item.source.path, reading.scan.slices, reading.open
        if model.selector is not None and item.source.kind != "image":
            chosen = model.selector.choose(
                map(model.canvas, slices[reading.stepped].split(32)), chosen
            )
        counted = np.zeros(len(slices), bool)
        counted[reading.stepped] = chosen
        scored = np.flatnonzero(counted | all_slices).tolist()
        slices, counted = slices if all_slices else slices[scored], counted[scored]
        given = {kind: mask[scored] for kind, mask in reading.masks.items()}
        batches = loop.scan_batches(model, slices, given, item.columns, runtime)
        answers = (loop.answer(model, runtime, batch) for batch in batches)
        _, probabilities, attention = loop.by_row([answers])
        in_folder = item.in_scan_folder or (item.source.kind == "image" and folder_scans)
        name = path.parent if in_folder else path
        places = [reading.positions[at] for at in scored]
        rows = (str(path), places, str(name), counted)
        table = pd.DataFrame(dict(zip(_SLICE_COLUMNS, rows, strict=True)))
        attention[~counted] = -np.inf
        table = model.table(table, probabilities, attention).assign(score=attention)
        if maps is not None:
            answer = model.decision.scan_table(table[counted], model.classes)["predicted"].item()
            by = "attention" if "attention" in table else f"p_{answer}"
            explained = sorted(table[counted].nlargest(_EXPLAINED, by).index)
            values = {name: np.array([text]) for name, text in item.columns.items()}
            masks = {at: {kind: mask[at, None] for kind, mask in given.items()} for at in explained}
            maps.add(
                item.source,
                {
                    places[at]: model.explain(slices[at], answer, masks[at], values)
                    for at in explained
                },
            )
        cautions = [*reading.cautions, *value_cautions(model.encoders, item.columns)]
        evidence = Evidence.of(model, slices, probabilities, counted, cautions)
        return _with_unscored(table, reading.positions.stop), evidence

    outcome = for_each_scan(inputs, read, classify, model.encoders)
    slices, scans = _tables(outcome.results, model)
    if maps is not None:
        maps.write_shares()
    # Without one answer, earlier predictions stay as they are.
    if table_path is not None and outcome.results:
        write_csv(table_path, slices)
        write_csv(scans_path(table_path), scans)
    outcome.raise_if_stopped(outcome.results and table_path)
    is_binary = len(model.classes) == 2
    positive, threshold = (
        (model.classes[1], model.decision.threshold) if is_binary else (None, None)
    )
    return Predictions(
        slices, scans, outcome.failures, positive, _track_record(Path(run)), threshold
    )


def _with_unscored(table: pd.DataFrame, length: int) -> pd.DataFrame:
    """Give every slice of a scan a row. Those that were not scored have no probabilities."""
    whole = table.set_index(table["slice"].to_numpy()).reindex(range(length))
    whole = whole.assign(path=table["path"][0], slice=whole.index, scan=table["scan"][0])
    return whole.assign(pooled=whole["pooled"].eq(True), score=whole["score"].fillna(-np.inf))


def _tables(
    results: list[tuple[pd.DataFrame, Evidence]], model: Predictor
) -> tuple[pd.DataFrame, pd.DataFrame]:
    answers = ["predicted", *probability_columns(model.classes)]
    scan_columns = [*_SCAN_COLUMNS, *answers, "caution"]
    if not results:
        return pd.DataFrame(columns=_SLICE_COLUMNS + answers), pd.DataFrame(columns=scan_columns)
    slices = pd.concat([table for table, _ in results], ignore_index=True)
    scores = slices.pop("score").to_numpy()
    if "attention" in slices:  # The attention is normalised over all images of a scan.
        slices = with_attention(slices, scores)
    evidence: dict[str, list[Evidence]] = {}
    for table, one_input in results:
        evidence.setdefault(table["scan"][0], []).append(one_input)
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
    folder = run_of(run.expanduser())
    exported = RunFolder.checkpoint_of(run) if folder is None else run
    if exported.name == RunFolder(run).exported.name and exported.with_name("README.md").exists():
        return f"The model's test results are in its card, {exported.with_name('README.md')}."
    if folder is None:
        return "No test results came with this model."
    if not folder.results.metrics.exists():
        return (
            f"The run has no test results. If it was stopped, continue with --resume {folder.path}."
        )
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
        with path.open(encoding="utf-8", errors="replace", newline="") as file:
            headings = next(csv.reader([file.readline(_LONGEST_HEADER)]))
        if headings[: len(columns)] != columns:
            raise CovnetError(f"{path} exists and was not made by predict. Choose another --out.")
        if added := [name for name in headings[len(columns) :] if not _ANSWERS.fullmatch(name)]:
            raise CovnetError(
                f"{path} has a column of your own, {added[0]!r}. Choose another --out."
            )
        if missing := [str(name) for name in inputs if not Path(name).expanduser().exists()]:
            raise CovnetError(
                f"There is no such file or folder: {', '.join(missing)}. Check the path. The "
                f"earlier predictions in {out} were left as they are."
            )
