"""A size-capped folder of checksummed entries, shared by all runs and safe to delete."""

import hashlib
import json
import os
import shutil
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from platformdirs import user_cache_path

from covnet.errors import CovnetError
from covnet.storage.atomic import atomic_path

KINDS = ("sources", "slices", "masks", "features")
_SUFFIX = ".entry"
_GENERATED = "phantoms"
_GB = 10**9
_DEFAULT_CAP_GB = 20
_SPARE_BYTES = 100 * 10**6  # This much stays free, so that the cache cannot fill the disk.


def digest(*parts: object) -> str:
    """Return a key for values with a stable `repr`."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


@cache
def code_hash(*names: str) -> str:
    """Return a key for some of covnet's files and folders, so that no entry outlives its code."""
    package, sha = Path(__file__).parents[1], hashlib.sha256()
    for path in (package / name for name in names):
        for file in sorted(path.rglob("*.*")) or [path]:
            sha.update(b"" if "__pycache__" in file.parts else file.read_bytes())
    return sha.hexdigest()[:32]


def _checksum(key: str, payload: bytes | memoryview) -> bytes:
    return zlib.crc32(payload, zlib.crc32(key.encode())).to_bytes(4)


class Cache:
    """The folder `COVNET_CACHE`, kept under `COVNET_CACHE_GB` by dropping the least recently used.

    An entry is one file, so jobs can share the folder without locks, also over NFS.

    Attributes:
        written: The number of bytes that were put through this object.
    """

    def __init__(self) -> None:
        self.root = Path(os.environ.get("COVNET_CACHE") or user_cache_path("covnet")).expanduser()
        cap = os.environ.get("COVNET_CACHE_GB") or _DEFAULT_CAP_GB
        try:
            self.cap = int(float(cap) * _GB)
        except (ValueError, OverflowError):
            raise CovnetError(f"COVNET_CACHE_GB is {cap!r}; set it to a number.") from None
        # File times come from a coarser clock than this one.
        self._opened = time.time() - 0.05
        self._room = self.written = 0

    def _path(self, kind: str, key: str) -> str:
        # Making a Path would take longer than reading the entry.
        return f"{self.root}/{kind}/{key[:2]}/{key}{_SUFFIX}"

    def generated(self, key: str) -> Path:
        """Return the folder for a generated dataset."""
        return self.root / _GENERATED / key

    def touch(self, kind: str, key: str) -> bool:
        """Say whether an entry exists, and mark it as in use."""
        try:
            os.utime(self._path(kind, key))
        except OSError:
            return False
        return True

    def get(self, kind: str, key: str) -> memoryview | None:
        """Return an entry, or None if it is missing or damaged."""
        try:
            with open(self._path(kind, key), "rb", buffering=0) as file:  # noqa: PTH123
                stored = memoryview(file.read())
        except OSError:
            return None
        return stored[:-4] if stored[-4:] == _checksum(key, stored[:-4]) else None

    def put(self, kind: str, key: str, payload: bytes | memoryview) -> None:
        """Store an entry."""
        stored = bytes(payload) + _checksum(key, payload)
        self.reserve(len(stored))
        self._room -= len(stored)
        self.written += len(stored)
        with atomic_path(Path(self._path(kind, key)), durable=False) as scratch:
            scratch.write_bytes(stored)

    def remembered(self, key: str, compute: Callable[[], object]) -> Any:
        """Return a result as JSON gives it back, and compute it only if there is no entry."""
        if (stored := self.get("sources", key)) is None:
            self.put(
                "sources", key, stored := memoryview(json.dumps(compute(), default=int).encode())
            )
        return json.loads(bytes(stored))

    def reserve(self, size: int) -> None:
        """Make room for `size` bytes, or refuse before any is written."""
        if size <= self._room:
            return
        try:
            for kind in KINDS:
                # Slices are patient data, so other accounts get no access.
                (self.root / kind).mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise CovnetError(
                f"Cannot create the cache in {self.root}: {error.strerror}. "
                "Point COVNET_CACHE at a folder that you can write to."
            ) from error
        entries = sorted((s.st_mtime, s.st_size, path) for path, s in self._entries(*KINDS))
        used = sum(length for _, length, _ in entries)
        in_use = sum(length for used_at, length, _ in entries if used_at >= self._opened)
        if in_use + size > self.cap:
            raise CovnetError(
                f"This run needs at least {(in_use + size) / _GB:.3g} GB of cache, and the cap is "
                f"{self.cap / _GB:.3g} GB. Raise it with COVNET_CACHE_GB."
            )
        if used + size > self.cap:
            # Free a tenth more than is needed, or every later entry would rescan the folder.
            for used_at, length, path in entries:
                if used + size <= 0.9 * self.cap or used_at >= self._opened:
                    break
                Path(path).unlink(missing_ok=True)
                used -= length
        free = shutil.disk_usage(self.root).free - _SPARE_BYTES
        if size > free:
            raise CovnetError(
                f"The cache in {self.root} needs {size / _GB:.3g} GB more, and its disk has "
                f"{max(free, 0) / _GB:.3g} GB to spare. Free some space, run `covnet cache clear`, "
                "or point COVNET_CACHE at another disk."
            )
        # Other jobs write here too, so look again after a gigabyte.
        self._room = min(self.cap - used, free, max(size, _GB))

    def _entries(self, *kinds: str) -> Iterator[tuple[str, os.stat_result]]:
        for kind in kinds:
            for folder in (self.root / kind).glob("??/"):
                for entry in os.scandir(folder):
                    if entry.name.endswith(_SUFFIX):
                        with suppress(FileNotFoundError):  # Another job has just deleted the entry.
                            yield entry.path, entry.stat()

    def usage(self) -> dict[str, tuple[int, int]]:
        """Return the number of entries and their bytes, for each kind."""
        sizes = {kind: [s.st_size for _, s in self._entries(kind)] for kind in KINDS}
        return {kind: (len(found), sum(found)) for kind, found in sizes.items()}

    def clear(self) -> None:
        """Delete every entry and generated dataset, and nothing else that lies in the folder."""
        for folder in self.root.glob(f"{_GENERATED}/{'[0-9a-f]' * 32}"):
            shutil.rmtree(folder)
        for path, _ in self._entries(*KINDS):
            Path(path).unlink(missing_ok=True)
