"""Compressing a written DICOM file. GDCM encodes what it can, since covnet does not use it."""

import gdcm
import imagecodecs
import pydicom
from pydicom import uid
from pydicom.encaps import encapsulate

LOSSLESS = [
    "ImplicitVRLittleEndian",
    "DeflatedExplicitVRLittleEndian",
    "RLELossless",
    "JPEGLosslessProcess14_1",
    "JPEGLSLossless",
    "JPEG2000Lossless",
]
_ENCODERS = {
    "JPEGBaseline8Bit": lambda pixels: imagecodecs.jpeg8_encode(pixels, level=100),
    "JPEGExtended12Bit": lambda pixels: imagecodecs.jpeg8_encode(pixels, 100, bitspersample=12),
    "HTJ2KLossless": lambda pixels: imagecodecs.htj2k_encode(pixels, reversible=True),
}


def recompress(path, syntax):
    data = pydicom.dcmread(path)
    if syntax in _ENCODERS:
        data.PixelData = encapsulate([bytes(_ENCODERS[syntax](data.pixel_array))])
        data["PixelData"].VR = "OB"
    if syntax in _ENCODERS or syntax.endswith("Endian"):
        data.file_meta.TransferSyntaxUID = getattr(uid, syntax)
        data.save_as(path)
        return
    reader, writer = gdcm.ImageReader(), gdcm.ImageWriter()
    change = gdcm.ImageChangeTransferSyntax()
    reader.SetFileName(str(path))
    assert reader.Read()
    change.SetTransferSyntax(gdcm.TransferSyntax(getattr(gdcm.TransferSyntax, syntax)))
    change.SetInput(reader.GetImage())
    assert change.Change()
    writer.SetFileName(str(path))
    writer.SetFile(reader.GetFile())
    writer.SetImage(change.GetOutput())
    assert writer.Write()
    assert pydicom.dcmread(path).file_meta.TransferSyntaxUID.is_compressed
