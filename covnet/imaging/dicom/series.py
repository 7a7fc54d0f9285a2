"""Sorting DICOM files into studies, and choosing each study's axial CT series."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from pathlib import Path

from tqdm import tqdm

from covnet.imaging.dicom.headers import Header, read_header
from covnet.imaging.dicom.patients import patient_keys
from covnet.imaging.dicom.privacy import DAMAGED
from covnet.imaging.dicom.stack import place, stack_slices
from covnet.imaging.refusal import UnreadableError
from covnet.imaging.source import Found, Source

Series = list[Header]


def add_studies(files: Sequence[Path], found: Found) -> None:
    """Enter in `found` the main series of each study, and what became of every other file."""
    export = _Export(files, found)
    for study in _groups(export.headers, _study):
        export.add_study(study)


def add_series_of(file: Path, beside: Sequence[Path], found: Found) -> None:
    """Enter in `found` the series of one file, out of the files `beside` it in its folder."""
    if own := _Export([file], found).headers:
        export = _Export([file, *(other for other in beside if other != file)], Found())
        export.found = found
        series = [header for header in export.headers if _series(header) == _series(own[0])]
        export.add_study(series, by_file=True)


class _Export:
    """The headers of some files, and the `Found` that their studies are entered in."""

    def __init__(self, files: Sequence[Path], found: Found) -> None:
        self.found = found
        self.headers: list[Header] = []
        self.damaged: dict[Path, Path] = {}
        for file in tqdm(files, "Reading DICOM headers", delay=2, leave=False, disable=None):
            try:
                header = read_header(file)
            except UnreadableError as error:
                found.failed.append((file, error.reason))
                self.damaged[file.parent] = file
                continue
            if header is None:
                found.left_out.append((file, "It is a DICOM report or index, not an image."))
            else:
                self.headers.append(header)
        self.patients = patient_keys(header.identity for header in self.headers)
        self.studies_in = Counter(folder for folder, _ in self._folders_and(_study))
        self.series_in = Counter(folder for folder, _ in self._folders_and(_series))

    def add_study(self, study: list[Header], by_file: bool = False) -> None:
        """Enter a study's main series; `by_file` names it by its first file, not its folder."""
        every = _groups(study, _series)
        usable = [series for series in every if not series[0].unfit]
        if not usable:
            kinds = " and ".join(sorted({str(series[0].unfit) for series in every}))
            reason = f"There is no axial CT series, only {kinds}. Export the axial chest CT."
            self.found.failed.append((_name(study, self.studies_in), reason))
            return
        best = max(usable, key=_merit)
        # The same series in another folder is a copy that someone wants read, or a part of it.
        chosen = [series for series in usable if _label(series[0]) == _label(best[0])]
        for series in every:
            if not any(series is one for one in chosen):
                self._pass_over(series, len(best))
        covered = set(map(place, best))
        if any(covered.isdisjoint(map(place, series)) for series in chosen):
            reason = "The series is spread over several folders. Put its files into one."
            self.found.failed.append((_name(best, self.studies_in), reason))
            return
        for series in chosen:
            self._add_series(series, by_file)

    def _add_series(self, series: Series, by_file: bool) -> None:
        path = series[0].path if by_file else _name(series, self.studies_in)
        try:
            if damaged := self.damaged.get(series[0].path.parent):
                raise UnreadableError(
                    path,
                    f"{damaged.name} is truncated or damaged, and may be a slice of this series. "
                    "Copy it again, or move it away.",
                )
            files = tuple(header.path for header in stack_slices(series, path).slices)
        except UnreadableError as error:
            self.found.failed.append((error.path, error.reason))
            return
        patient = self.patients[series[0].identity]
        path = path if path == files[0].parent else files[0]
        self.found.sources.append(Source(path, "dicom", files, patient))
        repeats = {header.path for header in series}.difference(files)
        self.found.left_out += [(file, "It repeats a slice of its series.") for file in repeats]

    def _pass_over(self, series: Series, chosen: int) -> None:
        kind = series[0].unfit or "another axial series"
        reason = f"It is {kind}. Files: {len(series)}, against {chosen} in the series that is read."
        self.found.left_out.append((_name(series, self.series_in), reason))
        self.found.failed += [(header.path, DAMAGED) for header in series if not header.whole]

    def _folders_and(self, key: Callable[[Header], Hashable]) -> set[tuple[Path, Hashable]]:
        return {(header.path.parent, key(header)) for header in self.headers}


def _study(header: Header) -> Hashable:
    # Anonymisers may blank a study's UID, or give everybody the same one.
    return header.identity, header.study or header.path.parent


def _label(header: Header) -> Hashable:
    return header.series, header.series_number


def _series(header: Header) -> Hashable:
    # Some scanners file a localiser under the series that it shows.
    return _study(header), header.path.parent, _label(header), header.unfit


def _merit(series: Series) -> tuple[bool, int, bool, int]:
    """The series rule: of the chest, then most slices, then original, then the earliest."""
    first = series[0]
    slices = max(len(set(map(place, series))), first.frames)
    return first.chest, slices, first.original, -first.series_number


def _name(headers: list[Header], neighbours: Counter[Path]) -> Path:
    """The folder of some files if they have it to themselves, or else the first of them."""
    first = headers[0].path
    return first.parent if neighbours[first.parent] == 1 else first


def _groups(headers: Iterable[Header], key: Callable[[Header], Hashable]) -> list[list[Header]]:
    groups = defaultdict(list)
    for header in headers:
        groups[key(header)].append(header)
    return list(groups.values())
