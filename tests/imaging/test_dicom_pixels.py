import gzip
import logging

import nibabel as nib
import numpy as np
import pydicom
import pytest
import torch
from pydicom import uid
from pydicom.encaps import encapsulate

from covnet.errors import CovnetError
from covnet.imaging import find_scans, read_mask, read_scan
from tests.imaging.compression import LOSSLESS, recompress
from tests.scans import ORIENTATIONS, ORIGIN, SPACING, chest_hu, write_dicom, write_nifti

HU = chest_hu()


def assert_mask_lies_on_its_pixels(folder, stem, stride=1):
    """Look up each pixel's patient-space position (PS3.3 C.7.6.2.1.1) in a mask of odd HU."""
    scan = read_scan(folder)
    mask = nib.load(scan.write_mask(scan.hu[:, 0] % 2 == 1, stem))
    voxels = np.asarray(mask.dataobj)
    for file in folder.iterdir():
        data = pydicom.dcmread(file)
        row, column = np.mgrid[: data.Rows : stride, : data.Columns : stride].reshape(2, -1)
        along, down = np.reshape(data.ImageOrientationPatient, (2, 3))
        lps = np.outer(column * data.PixelSpacing[1], along) + data.ImagePositionPatient
        lps += np.outer(row * data.PixelSpacing[0], down)
        indices = nib.affines.apply_affine(np.linalg.inv(mask.affine), lps * [-1, -1, 1])
        np.testing.assert_allclose(indices, indices.round().clip(min=0), atol=1e-2)
        found = voxels[tuple(indices.round().astype(int).T)]
        np.testing.assert_array_equal(found, data.pixel_array[row, column] % 2)


def test_position_orders_slices_not_name_or_number(tmp_path):
    order = np.random.default_rng(0).permutation(len(HU))
    files = write_dicom(tmp_path, HU, edit=lambda d, i: d.update({"InstanceNumber": order[-i]}))
    for file, name in zip(files, order, strict=True):
        file.rename(tmp_path / f"IM{name}")
    scan = read_scan(tmp_path)
    np.testing.assert_array_equal(scan.hu[:, 0], HU)
    np.testing.assert_allclose(scan.slices[:, 0], np.interp(HU, [-1250, 250], [0, 1]), atol=1e-6)
    assert scan.spacing == pytest.approx(SPACING)


@pytest.mark.parametrize(
    ("cosines", "stored"),
    [
        pytest.param([1, 0, 0, 0, 1, 0], HU, id="supine"),
        pytest.param([-1, 0, 0, 0, 1, 0], HU[:, :, ::-1], id="feet first"),
        pytest.param([-1, 0, 0, 0, -1, 0], HU[:, ::-1, ::-1], id="prone"),
        pytest.param([0, 1, 0, -1, 0, 0], HU.transpose(0, 2, 1)[:, ::-1], id="on the side"),
        pytest.param([1, 0, 0, 0, 0.96, -0.28], HU, id="tilted gantry"),
    ],
)
def test_any_position_reads_alike_and_gets_its_mask_back(tmp_path, cosines, stored):
    write_dicom(tmp_path / "ct", stored, ImageOrientationPatient=cosines)
    np.testing.assert_array_equal(read_scan(tmp_path / "ct").hu[:, 0], HU)
    assert_mask_lies_on_its_pixels(tmp_path / "ct", tmp_path / "mask")
    np.testing.assert_array_equal(read_mask(tmp_path / "mask.nii.gz"), HU % 2)


@pytest.mark.parametrize("syntax", LOSSLESS)
def test_lossless_syntaxes_read_alike_and_show_truncation(tmp_path, syntax):
    files = write_dicom(tmp_path, HU[:2])
    for file in files:
        recompress(file, syntax)
    np.testing.assert_array_equal(read_scan(tmp_path).hu[:, 0], HU[:2])
    files[1].write_bytes(files[1].read_bytes()[:-20])
    found = find_scans(tmp_path)
    assert not found.sources
    assert "truncated" in dict(found.failed)[files[1]]


@pytest.mark.parametrize("syntax", LOSSLESS)
@pytest.mark.parametrize("bits", [12, 16])
def test_signed_pixels_survive_compression(tmp_path, syntax, bits):
    def edit(data, index):
        data.set_pixel_data(HU[index], "MONOCHROME2", bits)

    [file] = write_dicom(tmp_path, HU[:1], RescaleIntercept=0, edit=edit)
    recompress(file, syntax)
    np.testing.assert_array_equal(read_scan(file).hu[:, 0], HU[:1])


def test_files_without_a_preamble(tmp_path):
    for file in write_dicom(tmp_path, HU, name="{}"):
        data = pydicom.dcmread(file)
        del data.file_meta
        data.preamble = None
        data.save_as(file, implicit_vr=True, little_endian=True)
    np.testing.assert_array_equal(read_scan(tmp_path).hu[:, 0], HU)


def test_each_slice_has_its_own_rescaling(tmp_path):
    def edit(data, index):
        data.set_pixel_data((HU[index] + index) * 2, "MONOCHROME2", 16)
        data.RescaleSlope, data.RescaleIntercept = 0.5, -index

    write_dicom(tmp_path, HU, edit=edit)
    np.testing.assert_array_equal(read_scan(tmp_path).hu[:, 0], HU)


@pytest.mark.parametrize(
    "tags",
    [
        {"PhotometricInterpretation": "MONOCHROME1"},
        {"RescaleSlope": None, "RescaleIntercept": None},
        {"RescaleSlope": None},
        {"RescaleSlope": "", "RescaleIntercept": ""},
        {"Modality": None},
        {"Modality": "", "ImageType": None, "SliceThickness": None, "SeriesNumber": None},
        {"edit": lambda data, _: [data.pop(x) for x in ("SamplesPerPixel", "BitsStored")]},
        {"edit": lambda data, _: data.pop("PhotometricInterpretation")},
    ],
)
def test_hu_survive_monochrome1_and_missing_tags(tmp_path, tags):
    write_dicom(tmp_path, HU, **tags)
    np.testing.assert_array_equal(read_scan(tmp_path).hu[:, 0], HU)


def test_without_a_modality_the_sop_class_decides(tmp_path):
    write_dicom(tmp_path, HU, Modality=None, SOPClassUID=uid.MRImageStorage)
    with pytest.raises(CovnetError, match="another modality"):
        read_scan(tmp_path)


def test_12_bit_lossy_jpeg(tmp_path):
    for file in write_dicom(tmp_path, HU, BitsStored=12, HighBit=11):
        recompress(file, "JPEGExtended12Bit")
    np.testing.assert_allclose(read_scan(tmp_path).hu[:, 0], HU, atol=2)


def test_big_endian(tmp_path):
    for file in write_dicom(tmp_path, HU):
        data = pydicom.dcmread(file)
        data.PixelData = data.pixel_array.byteswap().tobytes()
        data.file_meta.TransferSyntaxUID = uid.ExplicitVRBigEndian
        pydicom.dcmwrite(file, data)
    np.testing.assert_array_equal(read_scan(tmp_path).hu[:, 0], HU)


def test_a_modality_lookup_table(tmp_path):
    table = pydicom.Dataset()
    table.LUTDescriptor = [2048, 0, 16]
    table.add_new("LUTData", "US", list(range(2047, -1, -1)))
    tags = {"RescaleSlope": None, "RescaleIntercept": None, "ModalityLUTSequence": [table]}
    write_dicom(tmp_path, -1 - HU, **tags)
    np.testing.assert_array_equal(read_scan(tmp_path).hu[:, 0], HU)


def test_inverted_hu_are_refused(tmp_path):
    write_dicom(tmp_path, 2047 - HU, PhotometricInterpretation="MONOCHROME1")
    with pytest.raises(CovnetError, match="neither a chest CT's Hounsfield units"):
        read_scan(tmp_path)


def test_windowed_monochrome1_is_turned_to_white_bone(tmp_path):
    grey = np.interp(HU, [-1250, 250], [0, 255]).astype(np.uint8)
    write_dicom(
        tmp_path,
        HU,
        RescaleIntercept=0,
        edit=lambda data, index: data.set_pixel_data(255 - grey[index], "MONOCHROME1", 8),
    )
    np.testing.assert_allclose(read_scan(tmp_path).slices[:, 0], grey / 255, atol=1e-6)


@pytest.mark.parametrize(("padding", "expected"), [(4095, -1024), (-2000, -1024), (1064, 40)])
def test_padding_is_air_unless_tissue_has_its_value(tmp_path, padding, expected):
    def edit(data, index):
        stored = HU[index] + 1024
        stored[:3] = padding
        data.set_pixel_data(stored, "MONOCHROME2", 16)
        data.add_new("PixelPaddingValue", "SS", padding)

    write_dicom(tmp_path, HU, edit=edit)
    hu = read_scan(tmp_path).hu[:, 0]
    assert (hu[:, :3] == expected).all()
    np.testing.assert_array_equal(hu[:, 3:], HU[:, 3:])


def test_pixels_that_cannot_be_decoded_are_named(tmp_path):
    def edit(data, _):
        data.file_meta.TransferSyntaxUID = uid.MPEG2MPML
        data.PixelData = encapsulate([bytes(64)])

    write_dicom(tmp_path, HU, edit=edit)
    with pytest.raises(CovnetError, match=r"000\.dcm.*cannot be decoded"):
        read_scan(tmp_path)


def test_no_header_text_gets_out(tmp_path, caplog, capfd, recwarn):
    planted = {"PatientName": "Zorn^Q", "PatientID": "Zorn7", "SeriesDescription": "Zorn"}
    planted |= {"StudyInstanceUID": "1.2.9999", "SpecificCharacterSet": "ISO_IR 100"}
    for folder, tags in {"good": {}, "odd": {"Modality": "ZORN"}, "bad": {}}.items():
        for file in write_dicom(tmp_path / folder, HU, **planted, **tags):
            # Values that pydicom quotes as it complains of them.
            data = file.read_bytes().replace(b"1.2.9999", b"1.2.Zorn")
            data = data.replace(b"ISO_IR 100", b"Zorn_Zorn_")
            if folder == "bad":
                data = data.replace(str(ORIGIN[0]).encode(), b"Zorn_")
            file.write_bytes(data)
    caplog.set_level(logging.DEBUG, "pydicom")

    found = find_scans(tmp_path)
    [source] = found.sources
    assert source.tag("StudyInstanceUID") == "1.2.Zorn"
    scan = read_scan(source)
    mask = gzip.decompress(scan.write_mask(HU > 0, tmp_path / "mask").read_bytes())
    with pytest.raises(CovnetError) as caught:
        read_scan(tmp_path / "bad")
    assert caught.value.__context__ is None
    said = [found, source.patient, scan, mask, caught.value, caplog.text, capfd.readouterr()]
    assert "zorn" not in str([*said, *(warning.message for warning in recwarn)]).lower()
    assert source.patient not in repr(source)
    assert logging.getLogger("pydicom").level == logging.DEBUG


@pytest.fixture(scope="module")
def real_series(real_data):
    [source] = find_scans(real_data / "dicom").sources
    slices = sorted(map(pydicom.dcmread, source.files), key=lambda data: -data.SliceLocation)
    return slices, np.stack([data.pixel_array.astype(np.int16) - 1024 for data in slices])


def test_the_real_series_shuffled_and_recompressed(real_data, real_series, tmp_path):
    slices, hu = real_series
    (tmp_path / "ct").mkdir()
    rng = np.random.default_rng(0)
    for data, name in zip(slices, rng.permutation(len(slices)), strict=True):
        data.InstanceNumber = rng.integers(1000)
        data.save_as(tmp_path / f"ct/{name}")
        recompress(tmp_path / f"ct/{name}", LOSSLESS[name % len(LOSSLESS)])
    scan = read_scan(tmp_path / "ct")
    np.testing.assert_array_equal(scan.hu[:, 0], hu)
    assert torch.equal(scan.slices, read_scan(real_data / "dicom").slices)
    assert_mask_lies_on_its_pixels(tmp_path / "ct", tmp_path / "mask", stride=7)


def test_the_real_series_in_every_nifti_orientation(real_series, tmp_path):
    hu = real_series[1][:, ::8, ::7]
    for axes in ORIENTATIONS:
        path = write_nifti(tmp_path / "a.nii", hu, axes=axes)
        scan = read_scan(path)
        np.testing.assert_array_equal(scan.hu[:, 0], hu)
        mask = nib.load(scan.write_mask(hu < -500, tmp_path / "mask"))
        np.testing.assert_array_equal(mask.dataobj, nib.load(path).get_fdata() < -500)
