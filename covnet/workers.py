"""Reading on all cores, in processes that run ahead of the caller."""

import ctypes
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from itertools import islice
from typing import Any, TypeVar

import torch

from covnet import ranks
from covnet.errors import CovnetError

T = TypeVar("T")
U = TypeVar("U")

_MAX_WORKERS = 32
_BYTES_PER_WORKER = 2 * 10**9  # a large volume, while it is converted
# The process that feeds the device comes first.
_NICENESS = 10
# M_TRIM_THRESHOLD and M_MMAP_THRESHOLD. Otherwise the workers queue at the kernel for fresh pages.
_KEEP_FREED_MEMORY = {-1: 2**29, -3: 2**25}

_work: dict[str, Any] = {}


def count() -> int:
    """Return the number of reading processes: `COVNET_WORKERS`, or else one for each core."""
    # Any other way to start a process would run the user's script again.
    if sys.platform != "linux" or multiprocessing.current_process().daemon:
        return 1
    if given := os.environ.get("COVNET_WORKERS"):
        if not given.isdecimal():
            raise CovnetError(f"COVNET_WORKERS is {given!r}. Set it to a number of processes.")
        return max(int(given), 1)
    neighbours = min(ranks.world(), torch.cuda.device_count() or ranks.world())
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // neighbours
    return max(min(ranks.cores(neighbours), memory // _BYTES_PER_WORKER, _MAX_WORKERS), 1)


def mapped(
    job: Callable[[T], U], inputs: Sequence[T], *, batch: int = 1, ahead: int | None = None
) -> Generator[U, None, None]:
    """Yield the job's result for each input, in order. Close the generator to stop early.

    Args:
        job: Runs on the CPU in a copy of this process, so it can change nothing here.
        inputs: What it works on.
        batch: The number of inputs that are worth sending to a worker. One batch is done here.
        ahead: The largest number of batches that are done before the caller asks for them.
    """
    starts = range(0, len(inputs), batch)
    if len(starts) < 2 or count() < 2:
        yield from map(job, inputs)
        return
    size = min(count(), len(starts), ahead or len(starts))
    context = multiprocessing.get_context("fork")
    pool = ProcessPoolExecutor(size, context, _begin, (job, inputs, os.getpid()))
    try:
        futures = (pool.submit(_run, start, start + batch) for start in starts)
        pending = deque(islice(futures, ahead))
        while pending:
            results = pickle.loads(pending.popleft().result())
            pending.extend(islice(futures, 1))
            yield from results
    except BrokenProcessPool:
        raise CovnetError(
            f"One of {size} reading processes was killed, probably because memory ran out. Use "
            "fewer of them, for example with COVNET_WORKERS=1."
        ) from None
    finally:
        pool.shutdown(cancel_futures=True)


def _begin(job: Callable[[Any], Any], inputs: Sequence[Any], parent: int) -> None:
    _work.update(job=job, inputs=inputs)
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    os.nice(_NICENESS)
    with suppress(AttributeError):  # a C library other than glibc
        for option, value in _KEEP_FREED_MEMORY.items():
            ctypes.CDLL(None).mallopt(option, value)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def end_with_parent() -> None:
        """An orphan would keep its run's folder locked."""
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    threading.Thread(target=end_with_parent, daemon=True).start()


def _run(start: int, stop: int) -> bytes:
    # The pool's own pickler would put tensors in shared memory, of which containers have little.
    return pickle.dumps([_work["job"](one) for one in _work["inputs"][start:stop]], protocol=5)
