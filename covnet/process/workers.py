"""Reading on all cores, in processes that run ahead of the caller and may be killed."""

import multiprocessing
import os
import pickle
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Generic, TypeVar, cast

import torch

from covnet.errors import CovnetError, is_out_of_memory
from covnet.process import memory, ranks

T = TypeVar("T")
U = TypeVar("U")

MORE_MEMORY = "Use a machine or a job with more memory, or export a smaller scan."

_MAX_WORKERS = 32
_BYTES_PER_WORKER = 2 * 10**9  # A large volume takes this much while it is converted.
# A worker runs ahead until its pipe is full: by one scan, or by hundreds of small results.
_PIPE_BYTES = 2**20
# The process that feeds the device comes first.
_NICENESS = 10


def count() -> int:
    """Return the number of reading processes: `COVNET_WORKERS`, or else one for each core.

    With 0, the caller reads.
    """
    # Any other way to start a process would run the user's script again.
    if sys.platform != "linux" or multiprocessing.current_process().daemon:
        return 0
    if given := os.environ.get("COVNET_WORKERS"):
        if not given.isdecimal():
            raise CovnetError(f"COVNET_WORKERS is {given!r}. Set it to a number of processes.")
        return int(given)
    neighbours = min(ranks.world(), torch.cuda.device_count() or ranks.world())
    size = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // neighbours
    return max(min(ranks.cores(neighbours), size // _BYTES_PER_WORKER, _MAX_WORKERS), 1)


def mapped(
    job: Callable[[T], U], inputs: Sequence[T], lost: Callable[[T, str], U], *, at_most: int
) -> Generator[U, None, None]:
    """Yield the job's result for each input, in order. Close the generator to stop early.

    If a process dies, its input is tried again with the memory to itself, and the rest go on.

    Args:
        job: Runs on the CPU in a copy of this process, so it can change nothing here.
        inputs: What it works on.
        lost: Gives the result for an input that ends its process twice, from the reason.
        at_most: The number of processes that the work is worth. With 0, it is done here.
    """
    if not (size := min(count(), at_most)):
        yield from map(job, inputs)
        return
    done = 0
    while done < len(inputs):
        with suppress(_DiedError), closing(_in_turns(job, inputs[done:], size)) as results:
            for result in results:
                done += 1
                yield result
            return
        try:
            (result,) = _in_turns(job, inputs[done : done + 1], 1)
            size = max(size // 2, 1)  # The processes together needed too much memory.
        except _DiedError as death:
            result = lost(inputs[done], str(death))
        done += 1
        yield result


class _DiedError(Exception):
    """Why a process gave no result."""


def _in_turns(job: Callable[[T], U], inputs: Sequence[T], size: int) -> Generator[U, None, None]:
    # A ProcessPoolExecutor cannot tell which input ended a process, and it waits forever for one
    # that is killed while it sends a result.
    with ExitStack() as stack:
        shares = (inputs[turn::size] for turn in range(min(size, len(inputs))))
        workers = [stack.enter_context(closing(_Worker(job, share))) for share in shares]
        for number in range(len(inputs)):
            yield workers[number % size].result()


class _Worker(Generic[U]):
    """A process that works through some inputs, and sends the results through its own pipe."""

    def __init__(self, job: Callable[[T], U], inputs: Sequence[T]) -> None:
        import fcntl  # Windows lacks it

        reading, writing = os.pipe()
        with suppress(OSError):  # The system limits the total size of a user's pipes.
            fcntl.fcntl(writing, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
        self._pipe = os.fdopen(reading, "rb")
        self._process = multiprocessing.get_context("fork").Process(
            target=_work, args=(job, inputs, writing, os.getpid()), daemon=True
        )
        try:
            self._process.start()
        finally:
            os.close(writing)

    def result(self) -> U:
        """Wait for the next result, or raise what the job raised."""
        try:
            result, error = pickle.load(self._pipe)
        except (EOFError, pickle.UnpicklingError, MemoryError, RuntimeError) as failure:
            if isinstance(failure, RuntimeError) and not is_out_of_memory(failure):
                raise
            self.close()
            if self._process.exitcode == -signal.SIGKILL:
                cause = f"was killed, probably because memory ran out. {MORE_MEMORY}"
            else:
                cause = "crashed. It may be damaged, so copy or export it again."
            raise _DiedError(f"The process that read it {cause}") from None
        if error is not None:
            raise error
        return cast("U", result)

    def close(self) -> None:
        """End the process, whatever it is doing."""
        self._process.kill()
        self._process.join()
        self._pipe.close()


def _work(job: Callable[[T], U], inputs: Sequence[T], descriptor: int, parent: int) -> None:
    _begin(parent)
    with os.fdopen(descriptor, "wb") as pipe:
        try:
            for one in inputs:
                # The pickler of multiprocessing would put tensors in shared memory, of which
                # containers have little.
                pickle.dump((job(one), None), pipe, protocol=5)
                pipe.flush()
        except Exception as error:
            # The pipe may hold half of a result, so nothing more can be sent.
            if is_out_of_memory(error):
                signal.raise_signal(signal.SIGKILL)
            error.add_note(traceback.format_exc())
            pickle.dump((None, error), pipe)


def _begin(parent: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    os.nice(_NICENESS)
    # If memory runs out, the kernel should kill a worker, and not the main process.
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000", encoding="ascii")
    memory.keep_freed(memory.SMALL_BLOCKS)

    def end_with_parent() -> None:
        """An orphan would keep its run's folder locked."""
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    threading.Thread(target=end_with_parent, daemon=True).start()
