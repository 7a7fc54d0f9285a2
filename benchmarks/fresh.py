"""Measuring in a process of its own, so that peak memory belongs to one piece of work."""

import multiprocessing
import os
import resource
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any


def _measured(
    environment: dict[str, str], work: Callable[..., Any], *args: Any
) -> tuple[Any, float]:
    os.environ.update(environment)
    result = work(*args)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return result, peak / (1e6 if sys.platform == "darwin" else 1e6 / 1024)


def in_fresh_process(work: Callable[..., Any], *args: Any) -> tuple[Any, float]:
    """Return the work's result and its process's peak resident megabytes."""
    # A spawned child would inherit this process's peak; the fork server's children do not.
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        return pool.submit(_measured, dict(os.environ), work, *args).result()


@contextmanager
def scratch() -> Iterator[Path]:
    """Yield a temporary folder, and point the cache at an empty one inside it."""
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(COVNET_CACHE=f"{folder}/cache", WANDB_MODE="offline")
        yield Path(folder)


def clock(spent: Counter[str], stage: str, owner: object, name: str) -> None:
    """Add the time of every later call of a function or method to `spent[stage]`."""
    original = getattr(owner, name)

    def timed(*args: Any, **options: Any) -> Any:
        start = time.perf_counter()
        try:
            return original(*args, **options)
        finally:
            spent[stage] += time.perf_counter() - start

    setattr(owner, name, timed)
