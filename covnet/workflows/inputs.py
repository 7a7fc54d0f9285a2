"""Going through any mix of inputs, so that one bad scan does not stop the rest."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from covnet import ranks
from covnet.data.items import Finder, fault
from covnet.errors import CovnetError
from covnet.imaging import Scan, Source, read_scan
from covnet.segmentation import has_lungs

T = TypeVar("T")


def for_each_scan(
    inputs: Iterable[str | Path], job: Callable[[Source, Scan], T], title: str
) -> tuple[list[T], list[str]]:
    """Run a job on every readable scan with lungs, one in memory at a time.

    Returns:
        The job's results, and a message for each input that gave none.
    """
    find = Finder()
    sources: dict[tuple[Path, ...], Source] = {}
    for path in inputs:
        faults = len(find.faults)
        found = find(Path(path).expanduser())
        if not found and len(find.faults) == faults:
            find.faults.append(f"{path}: It holds no picture, NIfTI file or DICOM series.")
        for source in found:  # a shell pattern names each file of a series
            sources.setdefault(tuple(file.resolve() for file in source.files), source)

    def run(source: Source) -> T:
        scan = replace(read_scan(source), hu=None)  # a third of its memory, and not needed here
        if not has_lungs(scan.slices):
            raise CovnetError("No lungs found. Is it an axial chest CT in a lung window?")
        return job(source, scan)

    results = []
    for source in ranks.progress(sources.values(), title, "scan"):
        try:
            results.append(run(source))
        except CovnetError as error:
            find.faults.append(fault(source.path, str(error)))
    return results, find.faults
