"""Compressed voxels, through ISA-L, which inflates faster than zlib."""

from typing import IO

from isal import isal_zlib

_ZLIB_OR_GZIP = isal_zlib.MAX_WBITS | 32
_CHUNK = 2**16


def inflate(source: IO[bytes], target: IO[bytes], size: int) -> None:
    """Unpack the rest of a file, which must be one whole stream of at most `size` bytes."""
    inflater = isal_zlib.decompressobj(_ZLIB_OR_GZIP)
    while not inflater.eof:
        size -= target.write(inflater.decompress(chunk := source.read(_CHUNK)))
        if size < 0 or not chunk:
            raise EOFError
    target.seek(0)
