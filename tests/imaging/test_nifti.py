import gzip

import nibabel as nib
import numpy as np
import pytest
import torch

from covnet.errors import CovnetError
from covnet.imaging import lung_window, read_mask, read_scan
from tests.scans import ORIENTATIONS, SPACING, chest_hu, ras_affine, write_nifti

HU = chest_hu()


@pytest.mark.parametrize("axes", ORIENTATIONS)
def test_every_orientation_reads_alike_and_gets_its_mask_back(tmp_path, axes):
    path = write_nifti(tmp_path / "a.nii.gz", HU, axes=axes)
    image, scan = nib.load(path), read_scan(path)
    assert "".join(nib.aff2axcodes(image.affine)) == axes
    np.testing.assert_array_equal(scan.hu[:, 0], HU)
    np.testing.assert_allclose(scan.slices[:, 0], np.interp(HU, [-1250, 250], [0, 1]), atol=1e-6)
    assert scan.slices.is_contiguous()
    assert scan.spacing == pytest.approx(SPACING)

    written = scan.write_mask(scan.hu[:, 0] % 2 == 1, tmp_path / "mask")
    np.testing.assert_array_equal(nib.load(written).dataobj, image.get_fdata() % 2)
    np.testing.assert_array_equal(nib.load(written).affine, image.affine)
    np.testing.assert_array_equal(read_mask(written), HU % 2)


@pytest.mark.parametrize("kind", [nib.Nifti1Image, nib.Nifti2Image])
@pytest.mark.parametrize("name", ["a.nii", "A.NII.GZ"])
def test_scale_factors_a_trailing_axis_and_header_text(tmp_path, kind, name):
    image = kind((HU[..., None] + 1024) * 2, None)
    image.header.set_qform(ras_affine() / [[1000], [1000], [1000], [1]], "scanner")
    image.header.set_xyzt_units("meter")
    image.header.set_slope_inter(0.5, -1024)
    for field in ("descrip", "aux_file", "intent_name"):
        image.header[field] = "Jane Doe"
    image.header.extensions.append(nib.nifti1.Nifti1Extension("comment", b"Jane Doe"))
    image.to_filename(tmp_path / name)

    scan = read_scan(tmp_path / name)
    np.testing.assert_array_equal(scan.hu[:, 0], HU)
    assert scan.spacing == pytest.approx(SPACING)
    written = scan.write_mask(HU < -500, tmp_path / "mask")
    np.testing.assert_array_equal(nib.load(written).dataobj, HU[..., None] < -500)
    np.testing.assert_array_equal(nib.load(written).affine, nib.load(tmp_path / name).affine)
    assert b"Doe" not in gzip.decompress(written.read_bytes())


def test_a_single_plane_is_one_slice(tmp_path):
    nib.Nifti1Image(HU[0].T, np.diag([-1, -1, 1, 1])).to_filename(tmp_path / "a.nii")
    scan = read_scan(tmp_path / "a.nii")
    np.testing.assert_array_equal(scan.hu[:, 0], HU[:1])
    assert nib.load(scan.write_mask(HU[:1] > 0, tmp_path / "mask")).shape == HU[0].T.shape


@pytest.mark.parametrize("white", [1, 255])
def test_a_windowed_volume_is_not_windowed_again(tmp_path, white):
    windowed = lung_window(torch.from_numpy(HU))
    scan = read_scan(write_nifti(tmp_path / "a.nii", windowed.numpy() * white))
    assert scan.hu is None
    torch.testing.assert_close(scan.slices[:, 0], windowed)


@pytest.mark.parametrize("offset", [0, 1024])
def test_padding_is_air_with_or_without_the_intercept(tmp_path, offset):
    values, expected = HU + offset, HU.copy()
    values[:, :4], expected[:, :4] = -2000, -1024
    np.testing.assert_array_equal(
        read_scan(write_nifti(tmp_path / "a.nii", values)).hu[:, 0], expected
    )


@pytest.mark.parametrize(
    ("voxels", "affine", "cause"),
    [
        (np.stack([HU, HU], -1), np.eye(4), "not that of one volume"),
        (HU, None, "no orientation"),
        (HU.astype(np.complex64), np.eye(4), "complex"),
        ((HU < -500).astype(np.uint8), np.eye(4), "a mask"),
        (np.where(HU > 55, np.nan, HU), np.eye(4), "NaN"),
        (
            np.random.default_rng(0).normal(size=HU.shape),
            np.eye(4),
            "neither a chest CT's Hounsfield units",
        ),
    ],
)
def test_what_is_no_ct_volume_is_refused(tmp_path, voxels, affine, cause):
    nib.Nifti1Image(voxels, affine).to_filename(tmp_path / "a.nii")
    with pytest.raises(CovnetError, match=cause):
        read_scan(tmp_path / "a.nii")


@pytest.mark.parametrize("name", ["a.nii", "a.nii.gz"])
@pytest.mark.parametrize("length", [0, 100, 2000, -1])
def test_a_truncated_volume_is_named(tmp_path, name, length):
    path = write_nifti(tmp_path / name, HU)
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(CovnetError, match=f"{name}.*truncated"):
        read_scan(path)


def test_a_wrong_checksum_is_noticed(tmp_path):
    data = gzip.compress(write_nifti(tmp_path / "a.nii", HU).read_bytes() + bytes(99))
    (tmp_path / "a.nii.gz").write_bytes(data[:-8] + bytes(4) + data[-4:])
    with pytest.raises(CovnetError, match="damaged"):
        read_scan(tmp_path / "a.nii.gz")


def test_a_huge_volume_is_refused_from_its_header(tmp_path):
    header = nib.load(write_nifti(tmp_path / "a.nii", HU)).header
    header.set_data_shape((512, 512, 2049))
    (tmp_path / "a.nii").write_bytes(header.binaryblock + bytes(4))
    with pytest.raises(CovnetError, match="2049 slices of 512 × 512 are past the limit"):
        read_scan(tmp_path / "a.nii")


@pytest.mark.parametrize(("case", "step"), [("patient_1/volume_1", 1), ("patient_4/volume_5", -1)])
def test_real_volumes_run_head_first_with_their_masks(real_data, case, step):
    image, mask = (real_data / f"medseg/{part}/{case}.nii.gz" for part in ("images", "lesions"))
    scan = read_scan(image)
    for path, read in [(image, scan.slices[:, 0] * 255), (mask, read_mask(mask, like=scan))]:
        np.testing.assert_allclose(read, nib.load(path).get_fdata().T[::step, ::-1], atol=1e-4)
