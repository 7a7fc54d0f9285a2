import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
from PIL import Image

from covnet.imaging import ReadOptions, UnreadableError, read_mask, read_scan
from tests.imaging.writers import series_in_itk, write_unoriented, write_with_itk
from tests.scans import ORIENTATIONS, chest_hu, ras_affine, write_dicom, write_nifti

HU = chest_hu()
LABELS = (HU % 3).astype(np.uint8)


@pytest.fixture(params=["nifti", "dicom"])
def scan(request, tmp_path):
    if request.param == "dicom":
        return read_scan(write_dicom(tmp_path / "scan", HU)[0])
    return read_scan(write_nifti(tmp_path / "scan.nii", HU, axes="PIR"))


@pytest.mark.parametrize("suffix", [".nii", ".nrrd", ".mha"])
def test_a_mask_in_another_axis_order_is_aligned(tmp_path, scan, suffix):
    for axes in ORIENTATIONS[::5]:
        path = write_with_itk(tmp_path / f"mask{suffix}", LABELS, axes=axes)
        np.testing.assert_array_equal(read_mask(path, like=scan), LABELS)


def test_a_mask_of_a_part_of_the_scan_and_of_more_than_it(tmp_path, scan):
    whole = nib.load(write_nifti(tmp_path / "whole.nii", LABELS, axes="IPL"))
    part, expected = np.s_[1:4, 5:20, 8:], np.zeros_like(LABELS)
    expected[part] = LABELS[part]
    nib.as_closest_canonical(whole.slicer[part]).to_filename(tmp_path / "part.nii")
    np.testing.assert_array_equal(read_mask(tmp_path / "part.nii", like=scan), expected)

    nib.Nifti1Image(HU, ras_affine()).slicer[part].to_filename(tmp_path / "crop.nii")
    crop = read_scan(tmp_path / "crop.nii")
    np.testing.assert_array_equal(read_mask(tmp_path / "whole.nii", like=crop), LABELS[part])


@pytest.mark.parametrize(
    ("affine", "cause"),
    [
        (np.eye(4), "no orientation"),
        (None, "no orientation"),
        (ras_affine() @ nib.affines.from_matvec(np.eye(3), [1, 0, 0]), "position"),
        (ras_affine() @ nib.affines.from_matvec(np.eye(3), [0, 0.5, 0]), "position"),
        (ras_affine() @ np.diag([1, 1, -1, 1]), "direction"),
        (ras_affine((5, 0.8, 0.8)), "spacing"),
    ],
)
def test_a_mask_with_another_header_is_refused(tmp_path, scan, affine, cause):
    nib.Nifti1Image(LABELS, affine).to_filename(tmp_path / "mask.nii")
    with pytest.raises(UnreadableError, match=rf"mask\.nii.*{cause}.*save it with the scan's"):
        read_mask(tmp_path / "mask.nii", like=scan)


def test_a_mask_of_another_size_is_refused(tmp_path, scan):
    write_nifti(tmp_path / "mask.nii", LABELS[:, ::2, ::2], spacing=(5, 1.6, 1.4))
    Image.fromarray(LABELS[0]).save(tmp_path / "mask.png")
    for name in ("mask.nii", "mask.png"):
        with pytest.raises(UnreadableError, match=r"shape .* differs from its scan's \(6, 32, 40"):
            read_mask(tmp_path / name, like=scan)


def test_a_true_header_cannot_be_placed_on_a_scan_without_one(tmp_path):
    path = write_unoriented(tmp_path / "a.nii", HU, "LAS", np.eye(4))
    scan = read_scan(path, ReadOptions(orientation="LAS"))
    with pytest.raises(UnreadableError, match="gives no true orientation"):
        read_mask(write_nifti(tmp_path / "mask.nii", LABELS), like=scan)


@pytest.mark.parametrize(
    "cosines", [[1, 0, 0, 0, 1, 0], [-1, 0, 0, 0, 1, 0], [1, 0, 0, 0, 0.9659258, -0.258819]]
)
@pytest.mark.parametrize("missing", [False, True])
def test_masks_pass_to_and_from_itk(tmp_path, cosines, missing):
    files = write_dicom(tmp_path / "ct", HU, ImageOrientationPatient=cosines)
    if missing:
        files[2].unlink()
    scan, air = read_scan(tmp_path / "ct"), series_in_itk(tmp_path / "ct") < -500
    written = scan.write_mask(scan.hu[:, 0] < -500, tmp_path / "mask")
    ours = sitk.ReadImage(written)
    np.testing.assert_array_equal(sitk.GetArrayFromImage(ours), sitk.GetArrayFromImage(air))
    for geometry in ("GetOrigin", "GetSpacing", "GetDirection"):
        np.testing.assert_allclose(getattr(ours, geometry)(), getattr(air, geometry)(), atol=1e-4)
    sitk.WriteImage(air, tmp_path / "itk.nrrd")
    for path in (written, tmp_path / "itk.nrrd"):
        np.testing.assert_array_equal(read_mask(path, like=scan), scan.hu[:, 0] < -500)


def test_the_mask_of_a_sheared_nifti_opens_in_itk(tmp_path):
    affine = np.array([[-1, 0, 0, 5], [0, -0.96, 0, 6], [0, -0.28, -5, 7], [0, 0, 0, 1]])
    nib.Nifti1Image(HU.T, affine).to_filename(tmp_path / "a.nii")
    written = read_scan(tmp_path / "a.nii").write_mask(HU < -500, tmp_path / "mask")
    np.testing.assert_array_equal(sitk.GetArrayFromImage(sitk.ReadImage(written)), HU < -500)
    np.testing.assert_allclose(nib.load(written).affine, affine, atol=1e-6)
