import subprocess
import sys
from pathlib import Path

import numpy as np
import pydicom
import pytest
from pydicom.encaps import encapsulate, get_frame

from covnet.imaging import UnreadableError, read_scan
from tests.imaging.compression import LOSSLESS, recompress
from tests.scans import chest_hu, write_dicom

HU = chest_hu((1, 16, 20))
JPEG = [*LOSSLESS[3:], "JPEGExtended12Bit", "HTJ2KLossless"]
# Flips one bit in each of the first bytes of a file's pixel data, where a stream has its header.
FLIP_BITS = """
import random, sys
from pathlib import Path
from covnet.imaging import UnreadableError, read_scan

random.seed(0)
for path in map(Path, sys.argv[1:]):
    whole, refused = path.read_bytes(), 0
    start = whole.find(b"\\xe0\\x7f\\x10\\x00") if "Deflated" not in str(path) else len(whole) - 150
    for index in range(start, min(start + 150, len(whole))):
        damaged = bytearray(whole)
        damaged[index] ^= 1 << random.randrange(8)
        path.write_bytes(damaged)
        try:
            read_scan(path)
        except UnreadableError as error:
            assert error.path == path
            refused += 1
    print(refused)
"""


def test_no_flipped_bit_aborts_the_process(tmp_path):
    files = []
    for syntax in [*LOSSLESS[1:3], *JPEG]:
        files += write_dicom(tmp_path / syntax, HU)
        recompress(files[-1], syntax)
    command = [sys.executable, "-c", FLIP_BITS, *files]
    refused = subprocess.check_output(command, text=True, cwd=Path(__file__).parents[2]).split()
    assert len(refused) == len(files)
    assert min(map(int, refused)) > 0


@pytest.mark.parametrize("syntax", JPEG)
@pytest.mark.parametrize("fault", ["cut short", "another size"])
def test_a_stream_that_does_not_fill_its_slice_is_named(tmp_path, syntax, fault):
    [file] = write_dicom(tmp_path, HU)
    recompress(file, syntax)
    np.testing.assert_allclose(read_scan(file).hu[:, 0], HU, atol=2)
    data = pydicom.dcmread(file)
    if fault == "cut short":
        data.PixelData = encapsulate([get_frame(data.PixelData, 0, number_of_frames=1)[:-40]])
    else:
        data.Rows, data.Columns = data.Columns, data.Rows
    data.save_as(file)
    with pytest.raises(UnreadableError, match=r"000\.dcm: Its pixels are damaged"):
        read_scan(file)
