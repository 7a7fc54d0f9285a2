"""Running a job on any mix of inputs, and keeping the results if a scan fails or on Ctrl-C."""

import signal
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Generic, Protocol, TypeVar

from covnet.columns import find_column
from covnet.data.given_masks import attach_masks, without_masks
from covnet.data.intake import Reading, attempt, take, workers_for
from covnet.data.items import Finder, Item, fault, report
from covnet.data.needs import Needs
from covnet.data.tables.checks import refused_values
from covnet.errors import CovnetError
from covnet.imaging import ReadOptions, Scan, Source
from covnet.models.clinical import Clinical
from covnet.process import ranks, workers

T = TypeVar("T")
_READ_AHEAD = 4  # At most this many scans wait in memory.
_TABLES = (".csv", ".tsv", ".xlsx", ".xlsm")


class _HasScan(Protocol):
    """What a command's reader returns. The notes of its scan are logged."""

    @property
    def scan(self) -> Scan: ...


R = TypeVar("R", bound=_HasScan)


@dataclass
class Outcome(Generic[T]):
    """What came of some inputs.

    Attributes:
        results: The job's result for each input that gave one.
        failures: A message for each input that gave none.
        unread: The number of inputs that were not reached, because of Ctrl-C or SIGTERM.
    """

    results: list[T] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)
    unread: int = 0

    def raise_if_stopped(self, saved: object) -> None:
        """Raise the interruption again. Call this after the finished results have been saved."""
        if self.unread:
            kept = f" The {len(self.results)} finished scan(s) are in {saved}." if saved else ""
            raise KeyboardInterrupt(f"Stopped with {self.unread} input(s) left.{kept}")


@contextmanager
def _terminating_like_ctrl_c() -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


def _files(source: Source) -> tuple[Path, ...]:
    return tuple(file.resolve() for file in source.files)


def _find(inputs: Iterable[str | Path], columns: Sequence[str]) -> tuple[list[Item], list[str]]:
    paths = [Path(path).expanduser() for path in inputs]
    tables = [path for path in paths if path.suffix.lower() in _TABLES and path.is_file()]
    paths, find = [path for path in paths if path not in tables], Finder()
    if len(tables) > 1 or (columns and not tables):
        needed = f" It needs `path` and the columns {', '.join(columns)}." if columns else ""
        raise CovnetError(f"Give one table among the inputs.{needed}")
    for path in paths:
        if not (find(path) or find.search(path).failed):
            find.faults.append(f"{path}: It holds no image, volume or DICOM series.")
    sources: dict[tuple[Path, ...], Item] = {}
    # A shell pattern names each file of a series.
    for source in dict.fromkeys(source for path in paths for source in find(path)):
        sources.setdefault(_files(source), Item(source, ""))
    for table in tables:
        from covnet.data.tables.labels import LabelTable

        root = paths[0] if len(paths) == 1 and paths[0].is_dir() else table.parent
        # Beside other inputs, a table only describes those, and may have further rows.
        rows = LabelTable(table, labelled=False).items(root, Finder() if paths else find)
        for name in columns if rows else ():
            find_column(name, rows[0].columns)
        sources |= {key: row for row in rows if (key := _files(row.source)) in sources or not paths}
    items = without_masks(attach_masks(list(sources.values())))
    report("Left out", find.left_out)
    return items, find.faults


def read_chest(item: Item, needs: Needs, orientation: str | None, **options: bool) -> Reading:
    """Read an item as `take` does with these options, and refuse it as training would."""
    read_options = ReadOptions(needs.hu_window, orientation)
    masks = bool(needs.masks and needs.masks.given)
    reading = take(item, needs, read_options, masks=masks, **options)
    if reason := needs.refusal(reading.oddity, reading.open):
        raise CovnetError(f"{reason} covnet needs an axial chest CT in a lung window.")
    return reading


def for_each_scan(
    inputs: Iterable[str | Path],
    read: Callable[[Item], R],
    job: Callable[[Item, R], T],
    encoders: Sequence[Clinical] = (),
) -> Outcome[T]:
    """Run a job on every readable scan, while other processes read the next few.

    Args:
        inputs: Files and folders, and at most one table that lists or describes them.
        read: Reads a scan, on the CPU.
        job: What to do with it.
        encoders: The clinical branches, whose columns and values the table must have.
    """
    columns = list(dict.fromkeys(name for encoder in encoders for name in encoder.columns))
    items, faults = _find(inputs, columns)
    refused = refused_values(items, encoders)
    faults += [fault(items[at].source.path, reason) for at, reason in sorted(refused.items())]
    items = [item for at, item in enumerate(items) if at not in refused]
    outcome, done = Outcome[T](failures=faults), 0

    def attempt_reading(item: Item) -> R | str:
        if columns and item.row is None:
            return fault(item.source.path, "It has no row in the table.")
        return attempt(item, partial(read, item))

    def lost(item: Item, reason: str) -> R | str:
        return fault(item.source.path, reason)

    # A single scan is read in this process, which saves copying it. A crash loses no other result.
    at_most = min(workers_for(items), _READ_AHEAD) if len(items) > 1 else 0
    readings = workers.mapped(attempt_reading, items, lost, at_most=at_most)
    try:
        with _terminating_like_ctrl_c(), closing(readings):
            for item in ranks.progress(items, "Scans", "scan"):
                result: T | str
                if isinstance(reading := next(readings), str):
                    result = reading
                else:
                    report("Read", [(item.source.path, note) for note in reading.scan.notes])
                    result = attempt(item, partial(job, item, reading))
                if isinstance(result, str):
                    outcome.failures.append(result)
                else:
                    outcome.results.append(result)
                done += 1
    except KeyboardInterrupt:
        outcome.unread = len(items) - done
    return outcome
