"""Accuracy of patient inference, on data whose patient ids are hidden.

python -m benchmarks.patients                # phantoms; with COVNET_DATA, the real sets too
python -m benchmarks.patients --sheets DIR   # and contact sheets of the real sets' groups
"""

import argparse
import os
from collections.abc import Iterable
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sklearn.metrics.cluster import contingency_matrix, pair_confusion_matrix
from sklearn.model_selection import StratifiedGroupKFold

from benchmarks.measure import markdown_table
from benchmarks.stored import keep
from covnet.data.patients import SIGNATURE_BYTES, infer_patients, signature
from covnet.data.phantom import draw_patient
from covnet.data.sets.covid_ct import patient_ids
from covnet.imaging import find_scans, read_scan
from covnet.imaging.identifiers import identifier

Groups = NDArray[np.int64]
Signatures = NDArray[np.uint8]

TILE_WIDTH, TILE_HEIGHT = 96, 72
SHEET_COLUMNS, SHEET_ROWS = 16, 14
FOLDS, SPLITS = 5, 10
THUMBNAIL_BYTES = 64 * 64  # A signature starts with its thumbnail.


def phantoms(patients: int, slices: int) -> tuple[Signatures, list[str], Groups]:
    """Return the signatures, class folders and true patients of a set of phantoms."""
    signatures = np.empty((patients * slices, SIGNATURE_BYTES), np.uint8)
    folders: list[str] = []
    for patient in range(patients):
        diseased = patient >= patients // 2
        for grey in draw_patient(patient, diseased=diseased, slices=slices).slices:
            signatures[len(folders)] = signature(grey.astype(np.float32) / 255)
            folders.append("diseased" if diseased else "healthy")
    return signatures, folders, np.repeat(np.arange(patients), slices)


def read(path: Path) -> NDArray[np.float32]:
    """Read one image at its native size."""
    return read_scan(path).slices[0, 0].numpy()


def images(folder: Path) -> tuple[list[Path], Signatures, list[str]]:
    """Return the paths, signatures and folders of a tree of images."""
    paths = [source.path for source in find_scans(folder).sources]
    signatures = np.stack([signature(read(path)) for path in paths])
    return paths, signatures, [str(path.parent) for path in paths]


def infer_shuffled(signatures: Signatures, folders: list[str]) -> Groups:
    """Infer patients as if the files had random names, and answer in the given order."""
    order = np.random.default_rng(0).permutation(len(folders))
    return infer_patients(signatures[order], [folders[row] for row in order])[np.argsort(order)]


def score(name: str, groups: Groups, truth: Groups | None = None) -> dict[str, object]:
    """Describe the groups, and compare them with the true patients where those are known."""
    row: dict[str, object] = {
        "data": name,
        "slices": len(groups),
        "groups": groups.max() + 1,
        "largest": np.bincount(groups).max(),
    }
    if truth is None:
        return row
    (_, merged), (missed, found) = pair_confusion_matrix(truth, groups)
    table = contingency_matrix(truth, groups, sparse=True)
    return row | {
        "patients": truth.max() + 1,
        "precision": found / (found + merged) if found + missed else np.nan,
        "recall": found / (found + missed) if found + missed else np.nan,
        # The share of slices that have a slice of the same patient in another group.
        "exposed": (table.getnnz(axis=1) > 1)[truth].mean(),
    }


def leak(
    signatures: Signatures, folders: list[str], groups: Groups, truth: Groups
) -> dict[str, object]:
    """Classify each test slice as its nearest training thumbnail, in folds of whole groups."""
    thumbnails = signatures[:, :THUMBNAIL_BYTES].astype(np.float32)
    likeness = np.corrcoef(thumbnails, dtype=np.float32)
    labels = np.array(folders)
    nearest = np.empty((SPLITS, len(labels)), np.intp)
    for seed in range(SPLITS):
        splitter = StratifiedGroupKFold(FOLDS, shuffle=True, random_state=seed)
        for train, test in splitter.split(labels, labels, groups):
            nearest[seed, test] = train[likeness[np.ix_(test, train)].argmax(axis=1)]
    right = (labels[nearest] == labels).mean(axis=1)
    return {"1-NN": right.mean(), "sd": right.std(ddof=1), "own": (truth[nearest] == truth).mean()}


def write_sheets(folder: Path, name: str, paths: list[Path], groups: Groups) -> None:
    """Write contact sheets with a row for each group, sampled evenly from its slices."""
    strips = []
    for group in range(groups.max() + 1):
        rows = np.flatnonzero(groups == group)
        shown = rows[np.linspace(0, len(rows) - 1, min(len(rows), SHEET_COLUMNS)).astype(int)]
        strip = np.zeros((TILE_HEIGHT, SHEET_COLUMNS, TILE_WIDTH, 3), np.uint8)
        for column, row in enumerate(shown):
            grey = (255 * read(paths[row])).astype(np.uint8)
            small = cv2.resize(grey, (TILE_WIDTH, TILE_HEIGHT), interpolation=cv2.INTER_AREA)
            tile = cv2.cvtColor(small, cv2.COLOR_GRAY2BGR)
            cv2.putText(
                tile, paths[row].stem[-16:], (1, 9), cv2.FONT_HERSHEY_PLAIN, 0.7, (0, 0, 255)
            )
            strip[:, column] = tile
        strips.append(strip.reshape(TILE_HEIGHT, -1, 3))
    folder.mkdir(parents=True, exist_ok=True)
    for start in range(0, len(strips), SHEET_ROWS):
        sheet = np.vstack(strips[start : start + SHEET_ROWS])
        cv2.imwrite(str(folder / f"{name}-{start:03}.png"), sheet)


def accuracy(data: Path | None, sheets: Path | None) -> Iterable[dict[str, object]]:
    """Score the inference on each dataset, in file order and shuffled."""
    signatures, folders, truth = phantoms(120, 8)
    yield score("phantoms", infer_patients(signatures, folders), truth)
    yield score("phantoms, shuffled", infer_shuffled(signatures, folders), truth)
    signatures, folders, truth = phantoms(300, 1)
    yield score("phantoms, one slice each", infer_patients(signatures, folders), truth)
    if data is None:
        return

    paths, signatures, folders = images(data / "covid-ct" / "Images-processed")
    ids = patient_ids(data / "covid-ct")
    truth = np.unique([ids[identifier(path.name)] for path in paths], return_inverse=True)[1]
    groups = infer_patients(signatures, folders)
    yield score("COVID-CT", groups, truth) | leak(signatures, folders, groups, truth)
    found = infer_shuffled(signatures, folders)
    yield score("COVID-CT, shuffled", found, truth) | leak(signatures, folders, found, truth)
    if sheets:
        write_sheets(sheets, "covid-ct", paths, groups)

    paths, signatures, folders = images(data / "sars-cov-2")
    groups = infer_patients(signatures, folders)
    # There are no true ids, so the groups found in file order stand in for them.
    yield score("SARS-CoV-2", groups) | leak(signatures, folders, groups, groups)
    found = infer_shuffled(signatures, folders)
    yield score("SARS-CoV-2, shuffled", found, groups) | leak(signatures, folders, found, groups)
    if sheets:
        write_sheets(sheets, "sars-cov-2", paths, groups)


def main() -> None:
    """Print the table."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--sheets", type=Path, metavar="DIR", help="write contact sheets here")
    arguments = parser.parse_args()
    data = Path(folder) if (folder := os.environ.get("COVNET_DATA")) else None
    if arguments.sheets and data is None:
        parser.error("--sheets shows the real datasets: set COVNET_DATA to their folder")
    cv2.setNumThreads(1)
    table = pd.DataFrame(list(accuracy(data, arguments.sheets)))
    cells = table.map(
        lambda v: v if isinstance(v, str) else "" if pd.isna(v) else f"{round(v, 3):g}"
    )
    keep("patients", markdown_table(list(table), cells.to_numpy().tolist()))


if __name__ == "__main__":
    main()
