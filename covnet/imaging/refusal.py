"""Why a file cannot be read, and the sizes past which none is."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from covnet.errors import CovnetError, is_out_of_memory

MAX_PIXELS = 8192 * 8192
MAX_VOXELS = 2048 * 512 * 512


class UnreadableError(CovnetError):
    """A path that gives no scan, with a reason that names the cause and the remedy."""

    def __init__(self, path: Path, reason: str) -> None:
        # Both go into `args`, so that the error survives the trip back from a worker process.
        super().__init__(path, reason)
        self.path = path
        self.reason = reason

    def __str__(self) -> str:
        return f"{self.path}: {self.reason}"


class MaskError(UnreadableError):
    """A volume of labels that was given where a CT volume is needed."""


@contextmanager
def parsing(path: Path, name: str) -> Iterator[None]:
    """Turn whatever a parser raises into a refusal that does not quote the header."""
    try:
        yield
    # A damaged header can surface as any built-in error.
    except Exception as error:
        if isinstance(error, CovnetError) or is_out_of_memory(error):
            raise
        cause = getattr(error, "strerror", None) or f"It is truncated, damaged or not {name}"
        raise UnreadableError(path, f"{cause}. Copy or export it again.") from None


def check_size(path: Path, slices: int, height: int, width: int) -> None:
    """Refuse a scan by the size that its header states, before any of it is decoded."""
    if height * width > MAX_PIXELS:
        raise UnreadableError(
            path, f"{width} × {height} pixels are past the limit of {MAX_PIXELS:,}. Scale it down."
        )
    if slices * height * width > MAX_VOXELS:
        raise UnreadableError(
            path,
            f"{slices} slices of {width} × {height} are past the limit of {MAX_VOXELS:,} voxels. "
            "Crop the scan to the chest or export thicker slices.",
        )
