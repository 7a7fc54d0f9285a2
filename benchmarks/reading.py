"""The CPU time of `read_scan` beside SimpleITK's, in one run and on one thread.

COVNET_DATA=data python -m benchmarks.reading

SimpleITK lists and orders the series and returns its HU. `read_scan` also windows them.
"""

import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pydicom
import SimpleITK as sitk
import torch
from numpy.typing import NDArray

from benchmarks.measure import markdown_table, peak_megabytes
from benchmarks.stored import keep
from covnet.imaging import find_scans, read_scan
from tests.imaging.compression import recompress

REPEATS = 5


def read_with_itk(path: Path) -> NDArray[np.generic]:
    """The voxels of a volume, or of the DICOM series in a folder."""
    files = sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(path)) if path.is_dir() else path
    return sitk.GetArrayFromImage(sitk.ReadImage(files))


def cpu_seconds(work: Callable[[], object]) -> float:
    """The CPU time of one call, which other processes disturb less than wall time."""
    start = time.process_time()
    work()
    return time.process_time() - start


def repeat_series(files: tuple[Path, ...], count: int, folder: Path) -> Path:
    """Write a series of `count` slices 1 mm apart, with the real one's headers and pixels."""
    folder.mkdir()
    for index in range(count):
        data = pydicom.dcmread(files[index * len(files) // count])
        data.SOPInstanceUID = pydicom.uid.generate_uid()
        data.ImagePositionPatient[2] = -index
        data.save_as(folder / f"{index}.dcm")
    return folder


def inputs(real: Path, scratch: Path) -> Iterator[tuple[str, Path]]:
    """The real series, and the same slices in greater number and in other formats."""
    [source] = find_scans(real).sources
    yield f"{len(source.files)}, uncompressed DICOM", source.path
    long = repeat_series(source.files, 300, scratch / "long")
    yield "300, uncompressed DICOM", long
    packed = repeat_series(source.files, 30, scratch / "packed")
    for file in packed.iterdir():
        recompress(file, "JPEGLosslessProcess14_1")
    yield "30, JPEG Lossless DICOM", packed
    volume = sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(long)))
    for suffix in (".nii.gz", ".mha", ".nrrd"):
        sitk.WriteImage(volume, scratch / f"volume{suffix}", True, compressionLevel=1)
        yield f"300, compressed `{suffix}`", scratch / f"volume{suffix}"


def main() -> None:
    """Store the median times, their ratio, and the memory that `read_scan` adds."""
    real = Path(os.environ.get("COVNET_DATA", "data")) / "dicom"
    if not real.is_dir():
        raise SystemExit(f"There is no series in {real}. Set COVNET_DATA.")
    torch.set_num_threads(1)
    sitk.ProcessObject.SetGlobalDefaultNumberOfThreads(1)
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        for name, path in inputs(real, Path(scratch)):
            readers = partial(read_scan, path), partial(read_with_itk, path)
            if not np.array_equal(readers[0]().hu[:, 0], readers[1]()[::-1]):
                raise SystemExit(f"The two readers disagree on {name}.")
            times = [[cpu_seconds(reader) for reader in readers] for _ in range(REPEATS)]
            ours, itk = map(statistics.median, zip(*times, strict=True))
            memory = f"{peak_megabytes(readers[0]):.0f} MB"
            rows.append((name, f"{ours:.2f} s", f"{itk:.2f} s", f"{ours / itk:.2f}", memory))
    keep(
        "reading",
        markdown_table(("512² slices", "`read_scan`", "SimpleITK", "ratio", "memory"), rows),
    )


if __name__ == "__main__":
    main()
