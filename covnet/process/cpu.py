"""Which instructions the CPU has."""

from functools import cache
from pathlib import Path

_CPU_INFO = Path("/proc/cpuinfo")


def has_flag(flag: str) -> bool:
    """Say whether Linux lists a flag, such as `avx512_bf16`. Other systems list none."""
    return flag in _words(_CPU_INFO)


@cache
def _words(file: Path) -> frozenset[str]:
    try:
        return frozenset(file.read_text(encoding="utf-8").split())
    except OSError:
        return frozenset()
