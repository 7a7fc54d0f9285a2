"""Compressed voxels, through ISA-L, which inflates faster than zlib."""

from typing import IO

import numpy as np
from isal import isal_zlib
from numpy.typing import NDArray

_ZLIB_OR_GZIP = isal_zlib.MAX_WBITS | 32
_CHUNK = 2**16


def inflated(source: IO[bytes], size: int) -> NDArray[np.uint8]:
    """Unpack the rest of a file, which must be one whole stream of exactly `size` bytes."""
    inflater, data, filled = isal_zlib.decompressobj(_ZLIB_OR_GZIP), np.empty(size, np.uint8), 0
    while not inflater.eof:
        piece = inflater.decompress(chunk := source.read(_CHUNK))
        if filled + len(piece) > size or not chunk:
            raise EOFError
        data.data[filled : filled + len(piece)] = piece
        filled += len(piece)
    if filled < size:
        raise EOFError
    return data
