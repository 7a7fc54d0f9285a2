"""Time, peak memory and the hardware's name, for every benchmark."""

import contextlib
import ctypes
import gc
import platform
import statistics
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import psutil
import torch

CPU = torch.device("cpu")


def seconds(work: Callable[[], object], device: torch.device = CPU, budget: float = 0.3) -> float:
    """Return the median wall time of ``work``, repeated for about ``budget`` seconds.

    A first run warms up, and does not count.
    """

    def once() -> float:
        start = time.perf_counter()
        work()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return time.perf_counter() - start

    once()
    times = [once()]
    while sum(times) < budget:
        times.append(once())
    return statistics.median(times)


def peak_megabytes(work: Callable[[], object], device: torch.device = CPU) -> float:
    """Return the most memory that ``work`` holds beyond what was held before it.

    On a GPU this is torch's own count. On the CPU it is the process's resident size, sampled, so
    that it covers every library alike but may miss a very short peak.
    """
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        work()
        return (torch.cuda.max_memory_allocated(device) - before) / 1e6

    # glibc keeps freed pages, which the work would then reuse unseen.
    with contextlib.suppress(AttributeError, OSError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)
    process, done = psutil.Process(), threading.Event()
    sizes = [process.memory_info().rss]

    def watch() -> None:
        while not done.wait(0.0005):
            sizes.append(process.memory_info().rss)

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        work()
    finally:
        done.set()
        watcher.join()
    return (max(*sizes, process.memory_info().rss) - sizes[0]) / 1e6


def hardware(device: torch.device = CPU) -> str:
    """Name the processor or GPU, and the torch that runs on it."""
    if device.type == "cuda":
        return f"{torch.cuda.get_device_name(device)}, torch {torch.__version__}"
    name = platform.processor() or platform.machine()
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                name = line.partition(":")[2].strip()
    return (
        f"{name} ({torch.backends.cpu.get_cpu_capability()}), "
        f"{torch.get_num_threads()} of {psutil.cpu_count()} threads, torch {torch.__version__}"
    )


def markdown_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Lay out rows as a Markdown table."""
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)
