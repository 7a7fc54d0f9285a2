"""Work shared among the processes of a distributed run. With one process, these are plain calls."""

import logging
import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any, NoReturn, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor
from tqdm import tqdm

from covnet.errors import CovnetError, EchoedError

log = logging.getLogger(__name__)

T = TypeVar("T")
_ESTIMATE_AFTER, _WORTH_AN_ESTIMATE = 10, 60  # seconds
_in_progress: list[str] = []


def _joined() -> bool:
    return dist.is_available() and dist.is_initialized()


def rank() -> int:
    """Return this process's rank."""
    return dist.get_rank() if _joined() else 0


def world() -> int:
    """Return the number of processes."""
    return dist.get_world_size() if _joined() else 1


def slurm_tasks() -> int:
    """Return the number of processes that `srun` has started. A batch script is one process."""
    in_step = {"SLURM_STEP_ID", "SLURM_STEPID"} & set(os.environ)
    tasks = os.environ.get("SLURM_STEP_NUM_TASKS") or (in_step and os.environ.get("SLURM_NTASKS"))
    return int(tasks) if isinstance(tasks, str) and tasks.isdigit() else 1


def cores(processes: int = 1) -> int:
    """Return the number of cores for one of a node's processes. `srun` gives each its own."""
    allowed = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    if slurm_tasks() > 1 and (given := os.environ.get("SLURM_CPUS_PER_TASK", "")).isdigit():
        return min(allowed, int(given))
    is_bound = slurm_tasks() > 1 and allowed * processes <= (os.cpu_count() or 1)
    return allowed if is_bound else max(allowed // processes, 1)


def share(work: Sequence[T]) -> Sequence[T]:
    """Return this rank's share of the work."""
    return work[rank() :: world()]


def dealt_back(shares: Sequence[Sequence[T]]) -> list[T]:
    """Undo `share`: return all ranks' results in the order of the work."""
    return [shares[i % len(shares)][i // len(shares)] for i in range(sum(map(len, shares)))]


def gather(value: T) -> list[T]:
    """Return every rank's value, on every rank."""
    if world() == 1:
        return [value]
    values: list[Any] = [None] * world()
    dist.all_gather_object(values, value)
    return values


def fail(message: str) -> NoReturn:
    """Raise an error that all ranks have met together, so that it is reported once."""
    raise CovnetError(message) if rank() == 0 else EchoedError(message)


def on_each(job: Callable[[], T]) -> list[T]:
    """Run a job on every rank and gather the results. If it fails on one, all raise."""
    if world() == 1:
        return [job()]
    outcome: T | CovnetError
    try:
        outcome = job()
    except CovnetError as error:
        outcome = error
    outcomes = gather(outcome)
    for outcome in outcomes:
        if isinstance(outcome, CovnetError):
            fail(str(outcome))
    return cast("list[T]", outcomes)


def on_first(job: Callable[[], T]) -> T:
    """Run a job on the first rank alone, and hand its result or error to all."""
    return cast("T", on_each(lambda: job() if rank() == 0 else None)[0])


def on_first_patiently(job: Callable[[], T]) -> T:
    """Like `on_first`, for a job of any length: the ranks meet every second, so none times out."""
    if world() == 1:
        return job()
    device = torch.cuda.current_device() if torch.cuda.is_initialized() else -1

    def on_this_device() -> T:
        with torch.cuda.device(device):  # A new thread would otherwise use the first GPU.
            return job()

    with ThreadPoolExecutor(1) as pool:
        outcome = pool.submit(on_this_device if rank() == 0 else lambda: cast("T", None))
        while not all(gather(outcome.done())):
            wait([outcome], timeout=1)
        return on_first(outcome.result)


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor) -> Tensor:
        values = values.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(values)
        return values

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return total(gradient)


def total(values: Tensor) -> Tensor:
    """Sum a tensor over the ranks, differentiably."""
    return values if world() == 1 else cast("Tensor", _Sum.apply(values))


def duration(seconds: float) -> str:
    """Word a length of time.

    >>> duration(0.2), duration(600), duration(9000)
    ('1 s', '10 min', '2.5 hours')
    """
    if seconds < 90:
        return f"{max(seconds, 1):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 90 * 60 else f"{seconds / 3600:.1f} hours"


def progress(
    work: Iterable[T], title: str, unit: str, length: int | None = None, *, estimate: bool = True
) -> Iterator[T]:
    """Show a progress bar on the first rank's terminal, or an estimate of long work in its log.

    Work inside other such work leaves no bar behind, and gives no estimate.
    """
    hidden = True if rank() > 0 else None  # None hides it where the output is no terminal
    outermost = not _in_progress
    bar = tqdm(work, title, length, outermost, unit=unit, delay=1, mininterval=0.5, disable=hidden)
    started, estimate = time.monotonic(), estimate and outermost and bar.disable and bar.total
    _in_progress.append(title)
    try:
        for done, step in enumerate(bar):
            if estimate and done and (spent := time.monotonic() - started) > _ESTIMATE_AFTER:
                estimate = False
                if (left := spent * (bar.total / done - 1)) > _WORTH_AN_ESTIMATE:
                    log.info("%s: about %s more.", title, duration(left))
            yield step
    finally:
        _in_progress.remove(title)
