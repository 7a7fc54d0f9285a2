"""How covnet's own processes treat memory. A library call must never use this."""

import atexit
import ctypes
import gc
from collections.abc import Mapping
from contextlib import suppress

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4  # glibc's numbers for `mallopt`
_OBJECTS_BETWEEN_COLLECTIONS = 100_000

ALL = {_TRIM_THRESHOLD: -1, _MMAP_MAX: 0}
"""For training, where every step needs the same large tensors again."""
SMALL_BLOCKS = {_TRIM_THRESHOLD: 2**29, _MMAP_THRESHOLD: 2**25, _MMAP_MAX: 2**16}
"""For reading, where volumes differ in size, and would leave holes that nothing fills."""


def keep_freed(options: Mapping[int, int]) -> None:
    """Keep freed memory for reuse. glibc would return it, and then wait for fresh pages."""
    with suppress(AttributeError, TypeError):  # Only glibc has `mallopt`.
        for option, value in options.items():
            ctypes.CDLL(None).mallopt(option, value)


def collect_less() -> None:
    """Importing torch and timm makes millions of objects, which Python would keep scanning."""
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)
