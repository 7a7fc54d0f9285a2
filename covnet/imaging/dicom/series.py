"""Sorting DICOM files into studies, and choosing each study's axial CT series."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from covnet.imaging.dicom.choice import Series, best_series
from covnet.imaging.dicom.headers import Header, Parsed, read_headers
from covnet.imaging.dicom.joining import groups, join_lone_slices
from covnet.imaging.dicom.patients import Identity
from covnet.imaging.dicom.privacy import DAMAGED
from covnet.imaging.dicom.repeats import without_repeats
from covnet.imaging.dicom.stack import stack_slices
from covnet.imaging.refusal import UnreadableError
from covnet.imaging.source import Found, Source
from covnet.process import ranks, workers

_FILES_PER_BATCH = 500


def add_studies(files: Sequence[Path], result: Found, parsed: Parsed) -> list[Identity]:
    """Enter the main series of each study in `result`, and the reason for every other file.

    Returns:
        The identities of all images, which `Found.finish` needs.
    """
    export = _Export(*_read_all(files, result, parsed))
    for study in groups(export.headers, _study):
        export.add_study(study, result)
    return export.identities


def is_image(file: Path, result: Found, parsed: Parsed) -> bool:
    """Say whether a file holds slices. If not, enter the reason in `result`."""
    return bool(_read_all([file], result, parsed)[0])


class SeriesByFile:
    """The series that each file of one folder belongs to. Each series is put together once."""

    def __init__(self, files: Sequence[Path], parsed: Parsed) -> None:
        self._export = _Export(*_read_all(files, Found(), parsed))
        self._members = groups(self._export.headers, _series)
        self._numbers: dict[Path, set[int]] = {file: set() for file in files}
        for number, series in enumerate(self._members):
            for header in series:
                self._numbers[header.path].add(number)
        self._found: dict[frozenset[int], Found] = {}

    def __contains__(self, file: Path) -> bool:
        return file in self._numbers

    def of(self, file: Path) -> Found:
        """The series of a file, as the same object for all of its files."""
        if (numbers := frozenset(self._numbers[file])) not in self._found:
            headers = [header for number in sorted(numbers) for header in self._members[number]]
            # The file that was asked for comes first, so that an error names it.
            headers.sort(key=lambda header: header.path != file)
            self._found[numbers] = result = Found()
            self._export.add_study(headers, result, by_file=True)
            result.finish(self._export.identities)
        return self._found[numbers]


def _read_all(
    files: Sequence[Path], result: Found, parsed: Parsed
) -> tuple[list[Header], list[Path]]:
    """The headers of the images, and the files too damaged to tell which series they are of."""
    new, failures = [file for file in files if file not in parsed], {}
    processes = len(new) // _FILES_PER_BATCH
    outcomes = workers.mapped(_try_reading, new, lambda _, reason: reason, at_most=processes)
    with closing(outcomes):
        work = ranks.progress(outcomes, "Reading DICOM headers", "file", len(new))
        for file, outcome in zip(new, work, strict=True):
            if isinstance(outcome, str):
                failures[file] = outcome
            else:
                parsed[file] = outcome
    result.failed += failures.items()
    headers = []
    for file in (file for file in files if file not in failures):
        frames = parsed[file]
        if not frames:
            result.left_out.append((file, "It is a DICOM report or index, not an image."))
        headers += frames
    return headers, list(failures)


def _try_reading(file: Path) -> list[Header] | str:
    try:
        return read_headers(file)
    except UnreadableError as error:
        return error.reason


class _Export:
    """The DICOM files of one search, which are sorted into studies together."""

    def __init__(self, headers: list[Header], damaged: list[Path]) -> None:
        self.headers = join_lone_slices(headers)
        self.damaged = {file.parent: file for file in damaged}
        self.identities = list(dict.fromkeys(header.identity for header in self.headers))
        self.studies_in = _per_folder(self.headers, _study)
        self.series_in = _per_folder(self.headers, _series)

    def add_study(self, study: list[Header], result: Found, by_file: bool = False) -> None:
        """Enter a study's main series; `by_file` names it by its first file, not its folder."""
        all_series = groups(study, _series)
        usable = [series for series in all_series if not series[0].unfit]
        if not usable:
            kinds = " and ".join(sorted({str(series[0].unfit) for series in all_series}))
            reason = f"There is no axial CT series, only {kinds}. Export the axial chest CT."
            result.failed.append((_name(study, self.studies_in), reason))
            return
        best, sharp_kernel = best_series(usable)
        # The same series in another folder is either a copy, which is a scan too, or a part of it.
        chosen = [series for series in usable if _label(series[0]) == _label(best[0])]
        for series in all_series:
            if not any(series is other for other in chosen):
                self._pass_over(series, len(best), result)
        covered = {header.place for header in best}
        if any(covered.isdisjoint(header.place for header in series) for series in chosen):
            reason = "The series is spread over several folders. Put its files into one."
            result.failed.append((_name(best, self.studies_in), reason))
            return
        for series in chosen:
            self._add_series(series, sharp_kernel, result, by_file)

    def _add_series(self, series: Series, sharp_kernel: str, result: Found, by_file: bool) -> None:
        path = series[0].path if by_file else _name(series, self.studies_in)
        try:
            if damaged := self.damaged.get(series[0].path.parent):
                raise UnreadableError(
                    path,
                    f"{damaged.name} is truncated or damaged, and may be a slice of this series. "
                    "Copy it again, or move it away.",
                )
            if cut := next((header.path for header in series if not header.whole), None):
                raise UnreadableError(cut, DAMAGED)
            stack = stack_slices(without_repeats(series, path), path)
        except UnreadableError as error:
            result.failed.append((error.path, error.reason))
            return
        slices = stack.slices
        files = tuple(dict.fromkeys(header.path for header in slices))
        notes = []
        if series[0].joined:
            notes.append("Each slice has its own series UID, so they were joined by position.")
        if len(slices) < len(series):
            notes.append(f"Repeated slices were left out: {len(series) - len(slices)}.")
        path = path if path == files[0].parent else files[0]
        notes += stack.notes
        source = Source(path, "dicom", files, notes=tuple(notes), identity=series[0].identity)
        result.sources.append(replace(source, sharp_kernel=sharp_kernel))
        repeats = {header.path for header in series}.difference(files)
        result.left_out += [(file, "It repeats a slice of its series.") for file in repeats]

    def _pass_over(self, series: Series, chosen: int, result: Found) -> None:
        kind = series[0].unfit or "another axial series"
        reason = f"It is {kind}. It has {len(series)} slice(s), and the series in use has {chosen}."
        result.left_out.append((_name(series, self.series_in), reason))
        result.failed += {(header.path, DAMAGED) for header in series if not header.whole}


def _study(header: Header) -> Hashable:
    # Anonymisers may blank a study's UID, or give everybody the same one.
    return header.identity, header.study or header.path.parent


def _label(header: Header) -> Hashable:
    return header.series, header.series_number, header.kernel


def _series(header: Header) -> Hashable:
    # Some scanners file a localiser under the series that it shows.
    return _study(header), header.path.parent, _label(header), header.unfit


def _name(headers: list[Header], neighbours: Counter[Path]) -> Path:
    """The folder of some files if they have it to themselves, or else the first of them."""
    first = headers[0].path
    return first.parent if neighbours[first.parent] == 1 else first


def _per_folder(headers: Iterable[Header], key: Callable[[Header], Hashable]) -> Counter[Path]:
    return Counter(
        folder for folder, _ in {(header.path.parent, key(header)) for header in headers}
    )
