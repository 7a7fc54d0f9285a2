"""Multi-energy CT, and the HU that are read for measuring."""

import numpy as np
import pytest
from pydicom import Dataset, uid

from covnet.imaging import UnreadableError, read_hounsfield, read_scan
from tests.imaging.chests import whole_chest
from tests.imaging.writers import write_enhanced
from tests.scans import write_dicom, write_nifti

CHEST = whole_chest(shape=(16, 48, 48))
ENHANCED = np.where(CHEST > 0, CHEST + 150, CHEST)
NON_CONTRAST = {"ImageType": ["DERIVED", "PRIMARY", "AXIAL", "MAT_REMOVED"], "RescaleType": "HU"}


def monoenergetic(kev):
    characteristics = Dataset()
    characteristics.MonoenergeticEnergyEquivalent = kev
    return {
        "ImageType": ["ORIGINAL", "PRIMARY", "AXIAL", "VMI"],
        "MultienergyCTCharacteristicsSequence": [characteristics],
    }


@pytest.mark.parametrize(
    ("best", "other"),
    [
        ({}, monoenergetic(40)),
        ({}, monoenergetic(70)),
        ({}, NON_CONTRAST),
        ({"ConvolutionKernel": "B30f"}, monoenergetic(40) | {"ConvolutionKernel": "B70f"}),
        (monoenergetic(70), monoenergetic(40)),
        (monoenergetic(100), monoenergetic(190)),
        (NON_CONTRAST, monoenergetic(40)),
        ({}, {"SeriesDescription": "MonoE 40keV[HU]"}),
        ({}, {"ImageType": ["DERIVED", "PRIMARY", "AXIAL", "ME40KEV"]}),
        ({}, {"SeriesDescription": "Thorax VNC 1.0"}),
        ({"KVP": 120}, {"KVP": 80}),
    ],
)
def test_the_most_conventional_series_is_read(tmp_path, best, other):
    write_dicom(tmp_path / "other", ENHANCED, StudyInstanceUID="1.2", SeriesNumber=1, **other)
    write_dicom(tmp_path / "best", CHEST, StudyInstanceUID="1.2", SeriesNumber=2, **best)
    np.testing.assert_array_equal(read_scan(tmp_path).hu[:, 0], CHEST)


@pytest.mark.parametrize(
    ("tags", "kev"), [(NON_CONTRAST, None), (monoenergetic(70), None), (monoenergetic(40), 40)]
)
def test_any_series_in_hu_is_read_if_it_is_alone(tmp_path, tags, kev):
    write_dicom(tmp_path, CHEST, **tags)
    scan = read_scan(tmp_path)
    np.testing.assert_array_equal(scan.hu[:, 0], CHEST)
    assert scan.kev == kev


def test_the_energy_of_a_multi_frame_file_is_read(tmp_path):
    assert read_scan(write_enhanced(tmp_path, CHEST, **monoenergetic(50))).kev == 50


@pytest.mark.parametrize("offset", [0, 2.5])
@pytest.mark.parametrize("spectra", [({"KVP": 140}, {"KVP": 80}), ({}, monoenergetic(40))])
def test_spectra_in_one_series_are_never_mixed(tmp_path, spectra, offset):
    for number, (tags, hu) in enumerate(zip(spectra, [CHEST, ENHANCED], strict=True)):

        def edit(data, index, number=number):
            data.InstanceNumber = 2 * index + (number + index // 2) % 2
            data.SOPInstanceUID = uid.generate_uid()
            data.ImagePositionPatient[2] -= number * offset

        write_dicom(tmp_path, hu, name=f"{number}-{{}}", edit=edit, **tags)
    np.testing.assert_array_equal(read_scan(tmp_path).hu[:, 0], CHEST)


def test_acquisitions_that_follow_one_another_may_differ_in_voltage(tmp_path):
    write_dicom(
        tmp_path, CHEST, edit=lambda data, index: setattr(data, "KVP", 100 + index // 9 * 20)
    )
    np.testing.assert_array_equal(read_scan(tmp_path).hu[:, 0], CHEST)


@pytest.mark.parametrize(("kernel", "name"), [("B70f", "B70F"), ("Doe LUNG", "LUNG"), ("B31f", "")])
def test_a_sharp_kernel_is_named(tmp_path, kernel, name):
    write_dicom(tmp_path, CHEST, ConvolutionKernel=kernel)
    assert read_scan(tmp_path).sharp_kernel == name


RNG = np.random.default_rng(0)


@pytest.mark.parametrize(
    "hu",
    [
        CHEST - np.float32(20.25),
        CHEST[6:10, 16:30, 10:24],
        RNG.normal(40, 25, (4, 9, 9)),
        RNG.normal(500, 300, (4, 30, 30)),
        RNG.integers(1, 7, (4, 4, 5)),
    ],
    ids=["below -1024", "lung", "soft tissue", "bone", "digital phantom"],
)
def test_hu_for_measuring_are_those_that_were_stored(tmp_path, hu):
    path = write_nifti(tmp_path / "a.nii", hu.astype(np.float32))
    np.testing.assert_array_equal(read_hounsfield(path).hu[:, 0], hu.astype(np.float32))


def test_an_offset_is_removed_for_measuring_too(tmp_path):
    path = write_nifti(tmp_path / "a.nii", CHEST + 1024)
    np.testing.assert_array_equal(read_hounsfield(path).hu[:, 0], CHEST)


@pytest.mark.parametrize(
    "values", [np.interp(CHEST, [-1250, 250], [0, 255]), (CHEST - CHEST.mean()) / CHEST.std()]
)
def test_grey_levels_and_scaled_values_are_not_measured(tmp_path, values):
    with pytest.raises(UnreadableError, match="not Hounsfield units"):
        read_hounsfield(write_nifti(tmp_path / "a.nii", values.astype(np.float32)))
