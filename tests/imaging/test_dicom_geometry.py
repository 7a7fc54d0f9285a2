"""Exports whose slices make one scan only by their positions."""

import re

import numpy as np
import pydicom
import pytest

from covnet.imaging import UnreadableError, find_scans, read_scan
from tests.imaging.compression import LOSSLESS, recompress
from tests.imaging.writers import fresh_uids, write_enhanced
from tests.scans import ORIGIN, SPACING, chest_hu, write_dicom

HU = chest_hu((20, 16, 20))
SCHEMES = [
    ["SeriesInstanceUID"],
    ["StudyInstanceUID"],
    ["SeriesInstanceUID", "StudyInstanceUID", "FrameOfReferenceUID"],
    ["SeriesInstanceUID", "StudyInstanceUID", "SeriesNumber"],
]


def write_pass(folder, hu, depths, name="a", first=1, **tags):
    """Write slices at some millimetres below the origin, as a part of the folder's series."""

    def edit(data, index):
        data.ImagePositionPatient = [*ORIGIN[:2], ORIGIN[2] - depths[index]]
        data.SOPInstanceUID = pydicom.uid.generate_uid(entropy_srcs=[name, str(index)])
        data.InstanceNumber = first + index

    return write_dicom(folder, hu[: len(depths)], name=name + "{}", edit=edit, **tags)


@pytest.mark.parametrize("keywords", SCHEMES)
def test_slices_with_uids_of_their_own_are_one_scan(tmp_path, keywords):
    files = write_dicom(tmp_path, HU, edit=fresh_uids(*keywords))
    for file, name in zip(files, np.random.default_rng(0).permutation(20), strict=True):
        file.rename(tmp_path / str(name))
    scout = {"ImageType": ["LOCALIZER"], "SeriesNumber": 1}
    write_dicom(tmp_path, HU[:1], name="scout", edit=fresh_uids(*keywords), **scout)
    found = find_scans(tmp_path)
    assert (len(found.sources), len(found.left_out), found.failed) == (1, 1, [])
    for path in (tmp_path, found.sources[0], tmp_path / "7"):
        scan = read_scan(path)
        np.testing.assert_array_equal(scan.hu[:, 0], HU)
        assert "joined by position" in scan.notes[0]


@pytest.mark.parametrize("keywords", SCHEMES[:3])
def test_two_series_with_such_uids_stay_apart(tmp_path, keywords):
    edit = fresh_uids(*keywords)
    write_dicom(tmp_path, HU + 5, name="a{}", edit=edit, SeriesNumber=3)
    write_dicom(tmp_path, HU, name="b{}", edit=edit)
    np.testing.assert_array_equal(read_scan(tmp_path).hu[:, 0], HU)


@pytest.mark.parametrize("differs", ["PatientID", "StudyDate", "position"])
def test_lone_slices_of_different_scans_are_not_joined(tmp_path, differs):
    for index in range(4):
        tags = {"PatientID": "", "StudyInstanceUID": f"1.{index}"}
        if differs != "position":
            tags[differs] = f"2020010{index + 1}"
        depth = 3**index if differs == "position" else index
        write_pass(tmp_path, HU, [depth], name=f"{index}-", **tags)
    assert [len(source.files) for source in find_scans(tmp_path).sources] == [1] * 4


@pytest.mark.parametrize(
    ("depths", "heights", "note"),
    [
        ([0, 10, 20, 25, 30, 35], [10, 10, 7.5, 5, 5, 5], "unevenly spaced.*5 to 10 mm"),
        ([0, 5, 15, 20, 25, 30], [5, 7.5, 7.5, 5, 5, 5], "a gap, where 5 mm"),
        ([0, 15, 20, 25, 30, 35], [15, 10, 5, 5, 5, 5], "a gap, where 10 mm"),
    ],
)
def test_uneven_slices_are_read_with_their_true_volumes(tmp_path, depths, heights, note):
    write_pass(tmp_path, HU, depths)
    scan = read_scan(tmp_path)
    np.testing.assert_array_equal(scan.hu[:, 0], HU[:6])
    np.testing.assert_allclose(scan.voxel_volumes, np.multiply(heights, np.prod(SPACING[1:])))
    assert re.search(note, *scan.notes)


def test_a_tilted_gantry_shrinks_the_voxels(tmp_path):
    write_dicom(tmp_path, HU, ImageOrientationPatient=[1, 0, 0, 0, 0.96, -0.28])
    np.testing.assert_allclose(read_scan(tmp_path).voxel_volumes, 0.96 * np.prod(SPACING))


@pytest.mark.parametrize("depths", [[0, 5, 10, 60, 65], [0, 5, 15, 20, 35, 40, 50, 55]])
def test_a_series_that_lacks_much_is_refused(tmp_path, depths):
    write_pass(tmp_path, HU, depths)
    with pytest.raises(UnreadableError, match="Many slices are missing"):
        read_scan(tmp_path)


def test_a_slice_exported_twice_is_left_out(tmp_path):
    write_dicom(tmp_path, HU)
    [copy] = write_pass(tmp_path, HU[5:], [25], name="again", first=6)
    recompress(copy, "JPEGLSLossless")
    assert [path for path, _ in find_scans(tmp_path).left_out] == [copy]
    scan = read_scan(tmp_path)
    np.testing.assert_array_equal(scan.hu[:, 0], HU)
    assert scan.notes == ("Repeated slices were left out: 1.",)


@pytest.mark.parametrize(("acquisition", "shift"), [(2, 0), (2, 2), (1, 0)])
def test_overlapping_acquisitions_give_each_place_once(tmp_path, acquisition, shift):
    write_pass(tmp_path, HU, range(0, 60, 5), AcquisitionNumber=1)
    second = np.concatenate([HU[:3], HU[12:]])
    write_pass(
        tmp_path, second, range(45 - shift, 100 - shift, 5), "b", 13, AcquisitionNumber=acquisition
    )
    scan = read_scan(tmp_path)
    np.testing.assert_array_equal(scan.hu[:, 0], HU)
    assert scan.voxel_volumes.sum() == pytest.approx((100 - shift) * np.prod(SPACING[1:]))


def test_different_images_that_nothing_tells_apart_are_refused(tmp_path):
    write_dicom(tmp_path, HU)
    write_pass(tmp_path, HU, [25], name="other", first=6)
    with pytest.raises(UnreadableError, match="different images at one position"):
        read_scan(tmp_path)


@pytest.mark.parametrize("syntax", [None, *LOSSLESS])
def test_an_enhanced_file_reads_as_its_slices_would(tmp_path, syntax):
    def edit(data, index):
        data.set_pixel_data((HU[index] + 1100 + index).astype(np.uint16) * 2, "MONOCHROME2", 16)
        data.RescaleSlope, data.RescaleIntercept = 0.5, -1100 - index

    order = np.random.default_rng(0).permutation(20)
    file = write_enhanced(tmp_path, HU, order, edit=edit, Modality=None)
    if syntax:
        recompress_frames(file, syntax)
    assert [source.files for source in find_scans(tmp_path).sources] == [(file,)]
    for path in (file, tmp_path):
        scan = read_scan(path)
        np.testing.assert_array_equal(scan.hu[:, 0], HU)
        assert scan.spacing == pytest.approx(SPACING)


def recompress_frames(file, syntax):
    """GDCM rewrites the functional groups, so only the pixels are taken from it."""
    data = pydicom.dcmread(file)
    recompress(file, syntax)
    packed = pydicom.dcmread(file)
    data.file_meta, data["PixelData"] = packed.file_meta, packed["PixelData"]
    data.save_as(file)


def test_an_enhanced_file_with_two_phases_gives_the_first(tmp_path):
    def edit(data, index):
        data.ImagePositionPatient = [*ORIGIN[:2], ORIGIN[2] - 5 * (index % 10)]

    scan = read_scan(write_enhanced(tmp_path, HU, edit=edit))
    np.testing.assert_array_equal(scan.hu[:, 0], HU[:10])
    assert scan.notes == ("Repeated slices were left out: 10.",)


@pytest.mark.parametrize(("frames", "cause"), [(10**7, "past the limit"), (19, "damaged")])
def test_an_enhanced_file_is_checked_from_its_header(tmp_path, frames, cause):
    data = pydicom.dcmread(file := write_enhanced(tmp_path, HU))
    data.NumberOfFrames = frames
    data.save_as(file)
    assert cause in dict(find_scans(tmp_path).failed)[file]
