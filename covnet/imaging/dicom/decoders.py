"""Decoders that raise on a damaged stream.

Left to itself, pydicom prefers GDCM wherever that is installed, and GDCM aborts the whole process
on damaged JPEG, JPEG-LS and JPEG 2000 streams. So this module is a pydicom plugin for imagecodecs,
and the only one that the JPEG family is given.
"""

import struct
from functools import cache

import imagecodecs
import numpy as np
from pydicom import uid
from pydicom.pixels.decoders.base import Decoder, DecodeRunner, get_decoder

_CODECS = {
    **dict.fromkeys(uid.JPEGTransferSyntaxes, "jpeg8_decode"),
    **dict.fromkeys(uid.JPEGLSTransferSyntaxes, "jpegls_decode"),
    **dict.fromkeys(uid.JPEG2000TransferSyntaxes, "jpeg2k_decode"),
}
_END_OF_IMAGE = b"\xff\xd9"
_J2K_START = b"\xff\x4f\xff\x51"
_OTHER_SIZE = "The stream is not of the size that the DICOM header states"


@cache
def decoder_for(syntax: uid.UID) -> Decoder:
    """The decoder of a transfer syntax. pydicom's own decoders are left as they are."""
    if not syntax.is_compressed or syntax == uid.RLELossless:
        return get_decoder(syntax)
    decoder = Decoder(syntax)
    decoder.add_plugin("imagecodecs", (__name__, "decode_frame"))
    return decoder


def is_available(syntax: str) -> bool:
    """Tell pydicom whether this plugin decodes a transfer syntax."""
    return syntax in _CODECS


def decode_frame(stream: bytes, runner: DecodeRunner) -> bytes:
    """Decode one grey frame for pydicom."""
    # libjpeg fills in what is missing from a stream that stops early.
    if _END_OF_IMAGE not in stream:
        raise ValueError("The stream has no end")
    if runner.transfer_syntax in uid.JPEG2000TransferSyntaxes:
        # OpenJPEG allocates whatever size a damaged stream asks for (ISO 15444-1, A.5.1).
        right, bottom, left, top = struct.unpack_from(">8x4I", stream, stream.index(_J2K_START))
        if (bottom - top, right - left) != (runner.rows, runner.columns):
            raise ValueError(_OTHER_SIZE)
    decode = getattr(imagecodecs, _CODECS[runner.transfer_syntax])
    # Only the stream knows the type of its samples. A frame to decode into makes the codec refuse
    # any other type or size.
    for dtype in ("u2", "i2", "u1", "i1", "u4", "i4"):
        frame = np.zeros((runner.rows, runner.columns), dtype)
        try:
            frame = decode(stream, out=frame)
        except ValueError:
            continue
        return bytes(frame.astype(runner.pixel_dtype, copy=False).data)
    raise ValueError(_OTHER_SIZE)
