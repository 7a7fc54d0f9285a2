import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk

from covnet.errors import CovnetError
from covnet.imaging import ReadOptions, UnreadableError, find_scans, read_mask, read_scan
from tests.imaging.chests import whole_chest
from tests.imaging.writers import write_unoriented
from tests.scans import ORIENTATIONS, chest_hu, write_nifti

CHEST = whole_chest()
PLACEHOLDERS = {"none": None, "identity": np.eye(4), "itk": np.diag([-1, -1, 1, 1])}


@pytest.mark.parametrize("axes", ORIENTATIONS)
def test_the_anatomy_turns_a_chest_upright_and_its_masks_follow(tmp_path, axes):
    affine = list(PLACEHOLDERS.values())[ORIENTATIONS.index(axes) % 3]
    path = write_unoriented(tmp_path / "a.nii", CHEST, axes, affine)
    scan = read_scan(path)
    np.testing.assert_array_equal(scan.hu[:, 0], CHEST)
    [note] = scan.notes
    assert f"upright from the anatomy: {axes}" in note
    assert scan.spacing is scan.voxel_volumes is None

    odd = CHEST % 2 == 1
    written = nib.load(scan.write_mask(odd, tmp_path / "mask"))
    np.testing.assert_array_equal(written.dataobj, nib.load(path).get_fdata() % 2)
    drawn = write_unoriented(tmp_path / "drawn.nii", odd, axes, affine)
    np.testing.assert_array_equal(read_mask(drawn, like=scan), odd)


@pytest.mark.parametrize("suffix", [".mha", ".nrrd", ".nii"])
def test_an_array_saved_by_itk_with_only_a_spacing_is_checked(tmp_path, suffix):
    for stored, notes in [(CHEST, 1), (CHEST[::-1], 0)]:
        image = sitk.GetImageFromArray(stored)
        image.SetSpacing((3, 2, 10))
        sitk.WriteImage(image, tmp_path / f"a{suffix}")
        scan = read_scan(tmp_path)
        np.testing.assert_array_equal(scan.hu[:, 0], CHEST)
        assert (scan.spacing, len(scan.notes)) == ((10, 2, 3), notes)


def test_a_doubtful_header_is_kept_if_the_anatomy_says_nothing(tmp_path):
    path = write_unoriented(tmp_path / "a.nii", chest_hu(), "RAS", np.diag([2, 2, 5, 1]))
    scan = read_scan(path)
    np.testing.assert_array_equal(scan.hu[:, 0], chest_hu())
    assert "may be a placeholder" in scan.notes[0]


@pytest.mark.parametrize("affine", PLACEHOLDERS.values(), ids=PLACEHOLDERS)
@pytest.mark.parametrize("hu", [chest_hu(), chest_hu((12, 64, 64)), CHEST[12:]])
def test_unclear_anatomy_is_refused_until_the_setting_states_it(tmp_path, affine, hu):
    path = write_unoriented(tmp_path / "a.nii", hu, "PIR", affine)
    with pytest.raises(UnreadableError, match=r"--data\.reading\.orientation.*--orientation"):
        read_scan(path)
    scan = read_scan(path, ReadOptions(orientation="pir"))
    np.testing.assert_array_equal(scan.hu[:, 0], hu)
    assert len(scan.notes) == 1
    drawn = write_unoriented(tmp_path / "drawn.nii", hu % 2, "PIR", affine)
    np.testing.assert_array_equal(read_mask(drawn, like=scan), hu % 2)


def test_a_setting_that_the_anatomy_contradicts_is_obeyed_with_a_note(tmp_path):
    path = write_unoriented(tmp_path / "a.nii", CHEST, "LPS")
    scan = read_scan(path, ReadOptions(orientation="RPS"))
    np.testing.assert_array_equal(scan.hu[:, 0], CHEST[..., ::-1])
    assert "does not fit RPS" in scan.notes[1]


def test_a_true_header_overrules_the_setting_and_the_anatomy(tmp_path):
    mirrored = CHEST[..., ::-1]
    scan = read_scan(write_nifti(tmp_path / "a.nii", mirrored), ReadOptions(orientation="PIR"))
    np.testing.assert_array_equal(scan.hu[:, 0], mirrored)
    assert not scan.notes


@pytest.mark.parametrize("orientation", ["", "LP", "LRS", "XYZ", "LPSS"])
def test_a_bad_orientation_is_refused(orientation):
    with pytest.raises(CovnetError, match="three letters such as LPS"):
        ReadOptions(orientation=orientation)


def test_every_real_chest_is_turned_upright(real_data, tmp_path):
    sources = [*find_scans(real_data / "medseg/images").sources, real_data / "dicom"]
    for source, axes in zip(sources, ORIENTATIONS[::5], strict=True):
        grey = (read_scan(source).slices[:, 0] * 255).round().byte().numpy()
        scan = read_scan(write_unoriented(tmp_path / "a.nii", grey, axes, np.eye(4)))
        np.testing.assert_array_equal((scan.slices[:, 0] * 255).round(), grey)
