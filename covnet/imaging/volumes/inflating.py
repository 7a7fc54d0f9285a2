"""Compressed voxels, through ISA-L, which inflates faster than zlib."""

from collections.abc import Iterator
from typing import IO

from isal import isal_zlib

_ZLIB_OR_GZIP = isal_zlib.MAX_WBITS | 32
_CHUNK = 2**16


def inflated(source: IO[bytes], size: int) -> Iterator[bytes]:
    """Unpack the rest of a file, which must be one whole stream of at most `size` bytes."""
    inflater = isal_zlib.decompressobj(_ZLIB_OR_GZIP)
    while not inflater.eof:
        size -= len(piece := inflater.decompress(chunk := source.read(_CHUNK)))
        if size < 0 or not chunk:
            raise EOFError
        yield piece
