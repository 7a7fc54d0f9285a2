import shutil

import numpy as np
import pydicom
import pytest
from pydicom import uid

from covnet.errors import CovnetError
from covnet.imaging import find_scans, read_scan
from tests.scans import chest_hu, write_dicom

HU = chest_hu()
LOCALISER = {"ImageType": ["ORIGINAL", "PRIMARY", "LOCALIZER"]}
CORONAL = {"ImageOrientationPatient": [1, 0, 0, 0, 0, -1]}


def assert_reads(path, hu):
    np.testing.assert_array_equal(read_scan(path).hu[:, 0], hu)


def assert_refused(path, cause):
    found = find_scans(path)
    assert not found.sources
    assert cause in found.failed[0][1]
    with pytest.raises(CovnetError, match=cause):
        read_scan(path)


@pytest.mark.parametrize("flat", [True, False])
def test_the_rule_picks_one_series_and_names_the_rest(tmp_path, flat):
    longer = chest_hu((8, 32, 40), seed=1)
    series = [
        (longer, LOCALISER, "a localiser"),
        (longer, CORONAL, "not axial"),
        (longer, {"Modality": "PT"}, "PET"),
        (longer, {"ImageType": ["DERIVED", "SECONDARY", "AXIAL", "MIP"]}, "a projection"),
        (longer, {"ImagePositionPatient": None}, "dose report"),
        (longer, {"BodyPartExamined": "HEAD"}, "another axial series"),
        (longer[:3], {}, "another axial series"),
        (longer[:6], {"ImageType": ["DERIVED", "SECONDARY", "AXIAL"]}, "another axial series"),
        (HU, {"BodyPartExamined": "CHEST"}, None),
        (longer[:6], {}, "another axial series"),
    ]
    for number, (hu, tags, _) in enumerate(series):
        folder, name = tmp_path / ("all" if flat else str(number)), f"{number}-{{}}"
        write_dicom(folder, hu, name=name, StudyInstanceUID="1.2", SeriesNumber=number, **tags)
    found = find_scans(tmp_path)
    [source] = found.sources
    assert source.path == tmp_path / ("all" if flat else "8")
    assert not found.failed
    for path in (source, source.path, tmp_path):
        assert_reads(path, HU)
    causes = [cause for *_, cause in series if cause]
    for cause, (_, reason) in zip(causes, found.left_out, strict=True):
        assert cause in reason


def test_studies_in_one_folder_are_named_by_their_first_files(tmp_path):
    volumes = [chest_hu(seed=seed) for seed in range(2)]
    for index, hu in enumerate(volumes):
        write_dicom(tmp_path, hu, name=f"{index}-{{}}", StudyInstanceUID=f"1.{index}")
    sources = find_scans(tmp_path).sources
    assert [source.path.name for source in sources] == ["0-0", "1-0"]
    for source, hu in zip(sources, volumes, strict=True):
        assert_reads(source.path, hu)


def test_a_series_folder_reads_as_itself_whatever_else_it_holds(tmp_path):
    write_dicom(tmp_path, HU)
    write_dicom(tmp_path / "earlier", HU[:3])
    (tmp_path / "photo.heic").touch()
    assert [source.path for source in find_scans(tmp_path).sources] == [
        tmp_path,
        tmp_path / "earlier",
    ]
    assert_reads(tmp_path, HU)


def test_a_file_stands_for_its_own_series(tmp_path):
    write_dicom(tmp_path, HU)
    files = write_dicom(tmp_path, HU[3:], name="b{}", SeriesNumber=3)
    assert_reads(files[1], HU[3:])
    assert find_scans(files[1]).sources == find_scans(files[2]).sources


def test_a_lone_file_is_one_slice(tmp_path):
    [file] = write_dicom(tmp_path, HU[:1])
    assert_reads(file, HU[:1])
    assert read_scan(file).spacing[0] == 5


def test_a_localiser_a_report_and_a_copy_within_a_series_are_left_out(tmp_path):
    files = write_dicom(tmp_path, HU)
    write_dicom(tmp_path, HU[:1], name="scout", **LOCALISER, **CORONAL)
    shutil.copy(files[2], tmp_path / "copy")
    report = pydicom.dcmread(files[0])
    del report[0x00280000:]
    report.SOPClassUID = uid.XRayRadiationDoseSRStorage
    report.save_as(tmp_path / "dose", enforce_file_format=True)
    assert [path.name for path, _ in find_scans(tmp_path).left_out] == ["copy", "dose", "scout"]
    assert_reads(tmp_path, HU)


@pytest.mark.parametrize("phases", [True, False])
def test_acquisitions_are_phases_or_steps_of_the_table(tmp_path, phases):
    write_dicom(tmp_path, HU, edit=lambda d, i: d.update({"AcquisitionNumber": 1 if phases else i}))
    if phases:
        write_dicom(tmp_path, HU + 9, name="-{}", AcquisitionNumber=2, SOPInstanceUID="1.2")
    assert_reads(tmp_path, HU)


def test_a_copied_series_is_read_in_each_folder(tmp_path):
    write_dicom(tmp_path / "a", HU)
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    first, second = find_scans(tmp_path).sources
    assert (first.path.name, second.path.name, first.patient) == ("a", "b", second.patient)


def test_rounded_positions_are_no_gaps(tmp_path):
    def edit(data, _):
        data.ImagePositionPatient = [round(x, 1) for x in data.ImagePositionPatient]

    write_dicom(tmp_path, HU, spacing=(0.625, 1, 1), edit=edit)
    assert_reads(tmp_path, HU)


@pytest.mark.parametrize(
    ("tags", "cause"),
    [
        (LOCALISER, "only a localiser"),
        (CORONAL, "not axial"),
        ({"Modality": "MR"}, "MRI"),
        ({"PhotometricInterpretation": "PALETTE COLOR"}, "a colour image"),
        ({"ImagePositionPatient": [0, 0, 0]}, "duplicate slices"),
        ({"edit": lambda d, i: d.update({"PixelSpacing": [1 + i, 1]})}, "differ in size"),
    ],
)
def test_what_is_no_axial_ct_volume_is_refused(tmp_path, tags, cause):
    write_dicom(tmp_path, HU, **tags)
    assert_refused(tmp_path, cause)


def test_a_large_gap_fails_the_study_even_if_a_lesser_series_is_whole(tmp_path):
    for file in write_dicom(tmp_path, chest_hu((12, 32, 40)))[2:7]:
        file.unlink()
    write_dicom(tmp_path, HU[:2], name="b{}", SeriesNumber=3)
    assert_refused(tmp_path, "Many slices are missing: they lie 5 to 30 mm apart")


def test_a_series_spread_over_folders_is_refused(tmp_path):
    (tmp_path / "b").mkdir()
    for file in write_dicom(tmp_path / "a", HU)[4:]:
        file.rename(tmp_path / "b" / file.name)
    assert_refused(tmp_path, "spread over several folders")


def test_frames_without_positions_are_refused(tmp_path):
    def edit(data, _):
        data.set_pixel_data(HU, "MONOCHROME2", 16)

    write_dicom(tmp_path, HU[:1], edit=edit, ImagePositionPatient=None)
    assert_refused(tmp_path, "a multi-frame file without positions")


def test_a_huge_series_is_refused_from_its_headers(tmp_path, monkeypatch):
    monkeypatch.setattr("covnet.imaging.refusal.MAX_VOXELS", HU.size - 1)
    write_dicom(tmp_path, HU)
    assert_refused(tmp_path, "past the limit")


def test_a_last_slice_cut_anywhere_fails_its_series_and_no_other(tmp_path):
    last = write_dicom(tmp_path / "cut", HU[:2, :4, :4], name="IM{}")[-1]
    write_dicom(tmp_path / "whole", HU[:1])
    data = last.read_bytes()
    for length in [*range(0, len(data), 7), 129, len(data) - 1]:
        last.write_bytes(data[:length])
        found = find_scans(tmp_path)
        assert [source.path.name for source in found.sources] == ["whole"], length
        assert "truncated" in dict(found.failed)[last], length


@pytest.mark.parametrize(
    ("people", "groups"),
    [
        ([("7", "Doe^Jane", ""), ("7", "", "19500102"), ("8", "Doe^Jane", "")], [0, 0, 2]),
        ([("7", "Doe^Jane", "19500102"), ("7", "Roe^Jane", "19500102")], [0, 0]),
        ([("", "Doe^Jane^^", ""), ("", "DOE JANE", ""), ("", "Roe^Jim", "")], [0, 0, 2]),
        ([("ANON", "Anonymous", "19500102"), ("000", "", ""), ("", "No^Name", "")], [None] * 3),
        ([("1", "A", ""), ("1", "B", ""), ("1", "C", ""), ("1", "A", "")], [0, 1, 2, 0]),
        ([("1", "A", "19500102"), ("1", "B", "19600304")], [0, 1]),
        ([("patient0", "", ""), ("patient1", "", "")], [0, 1]),
    ],
)
def test_patients_are_told_apart(tmp_path, people, groups):
    for index, person in enumerate(people):
        tags = dict(zip(["PatientID", "PatientName", "PatientBirthDate"], person, strict=True))
        write_dicom(tmp_path / str(index), HU[:1], **tags)
    keys = [source.patient for source in find_scans(tmp_path).sources]
    assert [key and keys.index(key) for key in keys] == groups


def test_tags_are_read_by_keyword(tmp_path):
    write_dicom(tmp_path, HU[:1], AccessionNumber="A 17", StudyID="")
    [source] = find_scans(tmp_path).sources
    keywords = ["AccessionNumber", "SeriesNumber", "StudyID", "StationName"]
    assert [source.tag(keyword) for keyword in keywords] == ["A 17", "2", None, None]
    with pytest.raises(CovnetError, match="not a DICOM keyword"):
        source.tag("accession")
