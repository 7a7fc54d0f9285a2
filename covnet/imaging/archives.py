"""A zip archive of one scan, which is unpacked only while it is looked at."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from zipfile import ZipFile

from covnet.imaging.refusal import MAX_VOXELS, UnreadableError
from covnet.imaging.volumes.checks import parsing

_MAX_BYTES, _MAX_FILES = 4 * MAX_VOXELS, 20_000
_UNPACK = "Unpack it, or move it away."


@contextmanager
def unpacked(path: Path) -> Iterator[Path]:
    """Yield a scratch folder with the archive's files. Refusals of those name the archive."""
    with TemporaryDirectory(prefix="covnet-") as scratch:
        with parsing(path, "a zip archive without a password"), ZipFile(path) as archive:
            # zipfile reads no more than these sizes, keeps names inside the folder, and makes no
            # links.
            members = archive.infolist()
            if len(members) > _MAX_FILES or sum(one.file_size for one in members) > _MAX_BYTES:
                limit = f"{_MAX_FILES:,} files or {_MAX_BYTES / 1e9:.1f} GB"
                raise UnreadableError(path, f"It is an archive of more than {limit}. {_UNPACK}")
            if any(one.filename.lower().endswith(".zip") for one in members):
                raise UnreadableError(path, f"It is an archive of archives. {_UNPACK}")
            archive.extractall(scratch)
        try:
            yield Path(scratch)
        except UnreadableError as error:
            raise type(error)(path, error.reason.replace(scratch, str(path))) from None
