"""A zip archive of one scan, which is unpacked only while it is searched or read."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO
from zipfile import ZipFile

from covnet.imaging.refusal import MAX_VOXELS, UnreadableError, parsing

UNPACK = "Unpack it, or move it away."
_MAX_BYTES, _MAX_FILES = 4 * MAX_VOXELS, 20_000
_ZIP = "a zip archive without a password"


@contextmanager
def unpacked(path: Path, members: Sequence[str] = ()) -> Iterator[tuple[Path, dict[Path, str]]]:
    """Unpack an archive into a temporary folder. A refusal of a file there names the archive.

    Args:
        path: The archive.
        members: The names of the files to unpack. By default, all are unpacked.

    Yields:
        The folder, and each unpacked file with its name in the archive.
    """
    with TemporaryDirectory(prefix="covnet-") as scratch:
        with parsing(path, _ZIP), ZipFile(path) as archive:
            # zipfile reads no more than the stated sizes, keeps all names inside the folder, and
            # makes no links.
            entries = archive.infolist()
            if len(entries) > _MAX_FILES or sum(entry.file_size for entry in entries) > _MAX_BYTES:
                limit = f"{_MAX_FILES:,} files or {_MAX_BYTES / 1e9:.1f} GB"
                raise UnreadableError(path, f"It is an archive of more than {limit}. {UNPACK}")
            names = members or archive.namelist()
            files = {Path(archive.extract(name, scratch)): name for name in names}
        try:
            yield Path(scratch), files
        except UnreadableError as error:
            raise type(error)(path, error.reason.replace(scratch, str(path))) from None


@contextmanager
def opened_member(path: Path, member: str) -> Iterator[IO[bytes]]:
    """Open one file of an archive without unpacking it."""
    with parsing(path, _ZIP), ZipFile(path) as archive, archive.open(member) as file:
        yield file
