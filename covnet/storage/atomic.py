"""Writes that leave the old file or the new one, never a part of either."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from covnet.errors import CovnetError

PARTIAL = ".partial-"


@contextmanager
def atomic_path(path: Path, *, durable: bool = True) -> Iterator[Path]:
    """Yield a scratch path that replaces `path` if the block ends without an error.

    Args:
        path: The file to write. The scratch name ends like it, for writers that go by suffix.
        durable: Flush to the disk first, so that the file also survives a power cut.
    """
    scratch = path.with_name(f"{PARTIAL}{uuid.uuid4().hex[:8]}{''.join(path.suffixes[-2:])}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield scratch
            if durable:
                with scratch.open("r+b") as file:
                    os.fsync(file.fileno())
            scratch.replace(path)
        finally:
            scratch.unlink(missing_ok=True)
    except OSError as error:
        raise CovnetError(
            f"Cannot write {path}: {error.strerror or error}. Free some space or choose another "
            "folder; files written earlier are intact."
        ) from error


def write_text(path: Path, text: str) -> None:
    """Write UTF-8 text atomically."""
    with atomic_path(path) as scratch:
        scratch.write_text(text, encoding="utf-8")
