"""`covnet radiomics`."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple

import pandas as pd
from torch import Tensor

from covnet.columns import plain
from covnet.commands.region_features import BIN_WIDTH, COLUMNS, Preparation, region_features
from covnet.data.given_masks import KINDS, read_region
from covnet.data.intake import Reading
from covnet.data.items import Item
from covnet.errors import CovnetError
from covnet.imaging import ReadOptions, Scan, read_hounsfield
from covnet.inference.inputs import for_each_scan, read_chest
from covnet.inference.predictor import needs_of
from covnet.inference.runtime import Runtime
from covnet.segmentation import builtin_masker, examine
from covnet.segmentation.cautions import Caution
from covnet.storage.tables import write_csv

_RESULTS = ("mask_source", "caution", *COLUMNS)


@dataclass(frozen=True)
class Radiomics:
    """The result of `radiomics`.

    Attributes:
        scans: A row per scan, with `path`, the columns of any input table, `mask_source`,
            `caution`, `voxels`, `volume_ml` and a column for each feature under the IBSI's tag.
        failures: A message for each input that gave no row.
    """

    scans: pd.DataFrame
    failures: list[str]


class _Input(NamedTuple):
    """A scan in exact HU, with its own mask or else with what the segmenter needs to make one."""

    scan: Scan
    region: Tensor | Reading


class _Measured(NamedTuple):
    item: Item
    results: dict[str, str | float]


def radiomics(
    *inputs: str | Path,
    region: str = "lungs",
    label: int | None = None,
    range: Sequence[float] | None = None,
    bin_width: float = BIN_WIDTH,
    spacing: float | None = None,
    out: str | Path | None = None,
    orientation: str | None = None,
    accelerator: str = "auto",
    precision: str | None = None,
) -> Radiomics:
    """Compute the IBSI's first-order and co-occurrence features of a region of each scan, in HU.

    Args:
        *inputs: Files and folders, and at most one table that lists or describes them.
        region: `lungs` or `lesions`: the mask beside the scan, or else the built-in segmenter's.
        label: Take only this value, or this segment, of each scan's own mask.
        range: The lowest and highest HU that count. The bins start at the lowest.
        bin_width: The width of a bin in HU.
        spacing: Resample each slice to pixels of this many millimetres first.
        out: A new CSV file for the table.
        orientation: The directions of the axes, for volumes whose header states none.
        accelerator: Where the segmenter runs: `auto`, `cpu` or `gpu`.
        precision: The segmenter's precision. By default it is chosen from the hardware.
    """
    if region not in KINDS:
        raise CovnetError(f"The region is {region!r}; it can be lungs or lesions.")
    if label is not None and label < 1:
        raise CovnetError("The label must be at least 1, since 0 is a mask's background.")
    preparation, options = (
        Preparation(range, bin_width, spacing),
        ReadOptions(orientation=orientation),
    )
    target = None if out is None else Path(out).expanduser()
    if target is not None and target.exists():
        raise CovnetError(f"{out} already exists. Choose another --out.")
    # The segmenter is loaded only if a scan lacks its mask.
    masker, runtime = cache(builtin_masker), Runtime.choose(accelerator, precision)

    def read(item: Item) -> _Input:
        scan = read_hounsfield(item.source, options)
        if getattr(item, region) is not None:
            return _Input(scan, read_region(item, scan, region, label))
        if label is not None:
            raise CovnetError(
                f"It has no mask to take --label {label} from. Put its mask beside it, named like "
                f"the scan with _{region} at the end."
            )
        chest = read_chest(item, needs_of(masker()), orientation, choose=False)
        return _Input(scan, chest)

    def measure(item: Item, given: _Input) -> _Measured:
        cautions: list[str]
        if isinstance(chest := given.region, Reading):
            runtime.place(masker())
            with runtime.inference():
                findings = examine(masker(), chest.scan, chest.field, chest.cautions)
            mask, source = getattr(findings, region), "builtin"
            # The other cautions are about measures that only `segment` reports.
            cautions = [
                text
                for text in findings.cautions
                if isinstance(text, Caution) and text != Caution.AIRLESS_AREAS
            ]
        else:
            mask, source, cautions = given.region, "given", []
        features = region_features(given.scan, mask.numpy(), preparation)
        if given.scan.hu_estimated:
            cautions.append("its HU are estimates, as its values were scaled or shifted")
        if given.scan.kev is not None:
            cautions.append(f"its HU are those of a {given.scan.kev:g} keV image")
        if not features["voxels"]:
            cautions.append("the region has no voxels" + (" in the range" if mask.any() else ""))
        return _Measured(item, {"mask_source": source, "caution": "; ".join(cautions), **features})

    outcome = for_each_scan(inputs, read, measure)
    table = _table(outcome.results, target)
    if target is not None and outcome.results:
        write_csv(target, table)
    outcome.raise_if_stopped(outcome.results and target)
    return Radiomics(table, outcome.failures)


def _table(scans: Sequence[_Measured], target: Path | None) -> pd.DataFrame:
    def path_of(item: Item) -> str:
        """The reader of a label table takes a relative path to start at the table's folder."""
        path = item.source.path
        return (
            str(path)
            if target is None or path.is_absolute()
            else os.path.relpath(path, target.parent)
        )

    headings = _free_headings(heading for item, _ in scans for heading in item.cells)
    rows = [
        {"path": path_of(item)}
        | {new: item.cells.get(old, "") for old, new in headings.items()}
        | results
        for item, results in scans
    ]
    return pd.DataFrame(rows, columns=["path", *headings.values(), *_RESULTS])


def _free_headings(headings: Iterable[str]) -> dict[str, str]:
    """Map an input table's headings to ones that differ from those of the results."""
    renamed = {heading: heading for heading in headings}
    results = {plain(name) for name in ("path", *_RESULTS)}
    taken = results | {plain(heading) for heading in renamed}
    for heading in renamed:
        if plain(heading) in results:
            while plain(renamed[heading]) in taken:
                renamed[heading] = f"input_{renamed[heading]}"
            taken.add(plain(renamed[heading]))
    return renamed
