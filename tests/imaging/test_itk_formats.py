import gzip

import numpy as np
import pytest
import SimpleITK as sitk

from covnet.imaging import MaskError, UnreadableError, find_scans, read_mask, read_scan
from tests.imaging.writers import write_with_itk
from tests.scans import ORIENTATIONS, SPACING, chest_hu

HU = chest_hu()
SUFFIXES = [".mha", ".mhd", ".nrrd", ".nhdr"]


def edit_header(path, old, new):
    data = path.read_bytes()
    assert old in data
    path.write_bytes(data.replace(old, new))


@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize("suffix", SUFFIXES)
def test_volumes_read_alike_and_get_their_masks_on_their_grid(tmp_path, suffix, compress):
    for axes in ORIENTATIONS[::5]:
        path = write_with_itk(tmp_path / f"a{suffix}", HU, axes=axes, compress=compress)
        scan = read_scan(path)
        np.testing.assert_array_equal(scan.hu[:, 0], HU)
        assert scan.spacing == pytest.approx(SPACING)
        np.testing.assert_allclose(scan.voxel_volumes, [np.prod(SPACING)] * len(HU), rtol=1e-6)
        mask = sitk.ReadImage(scan.write_mask(HU < -500, tmp_path / "mask"))
        # ITK refuses to compare images that lie on different grids.
        assert sitk.GetArrayFromImage(mask == (sitk.ReadImage(path) < -500)).all()


@pytest.mark.parametrize("suffix", [".mhd", ".nhdr"])
@pytest.mark.parametrize("compress", [False, True])
def test_a_data_file_belongs_to_its_header(tmp_path, suffix, compress):
    path = write_with_itk(tmp_path / f"a{suffix}", HU, compress=compress)
    [voxels] = set(tmp_path.iterdir()) - {path}
    found = find_scans(tmp_path)
    assert [source.files for source in found.sources] == [(path, voxels)]
    assert not found.failed + found.left_out
    with pytest.raises(UnreadableError, match=r"Name the \.mhd or \.nhdr"):
        read_scan(voxels)


@pytest.mark.parametrize("suffix", [".mhd", ".nhdr"])
@pytest.mark.parametrize("how", ["missing", "relative", "absolute", "link", "list"])
def test_a_missing_or_outside_data_file_is_refused_and_not_named(tmp_path, suffix, how):
    path = write_with_itk(tmp_path / f"in/a{suffix}", HU)
    outside = path.with_suffix(".raw").rename(tmp_path / "Zorn.raw")
    name, cause = {
        "missing": ("Zorn.raw", "missing"),
        "relative": ("../Zorn.raw", "outside its folder"),
        "absolute": (str(outside), "outside its folder"),
        "link": (".Zorn", "outside its folder"),
        "list": ("LIST", "a file per slice"),
    }[how]
    (tmp_path / "in/.Zorn").symlink_to(outside)
    edit_header(path, b"a.raw", name.encode())
    good = write_with_itk(tmp_path / "in/b.mha", HU)
    found = find_scans(tmp_path / "in")
    assert [source.path for source in found.sources] == [good]
    [(failed, reason)] = found.failed
    assert (failed, cause in reason, "Zorn" in reason) == (path, True, False)


def test_big_endian_metaimage_with_older_field_names(tmp_path):
    (tmp_path / "a.dat").write_bytes(b"skipped" + HU[::-1].astype(">i2").tobytes())
    (tmp_path / "a.mhd").write_text(
        "NDims = 3\r\nDimSize = 40 32 6\r\nElementSize = 0.7 0.8 5\r\nPosition = 1 2 3\r\n"
        "ElementByteOrderMSB = True\r\nElementType = MET_SHORT\r\nHeaderSize = -1\r\n"
        "ElementDataFile = a.dat\r\n"
    )
    scan = read_scan(tmp_path)
    np.testing.assert_array_equal(scan.hu[:, 0], HU)
    assert scan.spacing == pytest.approx(SPACING)


def test_nrrd_in_another_patient_space(tmp_path):
    header = (
        "NRRD0004\ntype: short\ndimension: 3\nspace: RAS\nsizes: 40 32 6\nendian: little\n"
        "space directions: (-0.7,0,0) (0,-0.8,0) (0,0,-5)\nencoding: raw\nspace origin: (1,2,3)\n\n"
    )
    (tmp_path / "a.nrrd").write_bytes(header.encode() + HU.astype("<i2").tobytes())
    np.testing.assert_array_equal(read_scan(tmp_path).hu[:, 0], HU)


@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize("suffix", [".mha", ".nrrd"])
def test_a_truncated_volume_is_named(tmp_path, suffix, compress):
    path = write_with_itk(tmp_path / f"a{suffix}", HU, compress=compress)
    whole = path.read_bytes()
    for length in (0, 30, 200, 2000, -20):
        path.write_bytes(whole[:length])
        with pytest.raises(UnreadableError, match=f"a{suffix}: It is truncated"):
            read_scan(path)


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize(
    ("sizes", "cause"),
    [
        (b"512 512 2049", "past the limit"),
        (b"9000 9000 1", "past the limit"),
        (b"40 32 5", "damaged"),
    ],
)
def test_stated_sizes_are_checked(tmp_path, suffix, sizes, cause):
    path = write_with_itk(tmp_path / f"a{suffix}", HU)
    edit_header(path, b"40 32 6", sizes)
    with pytest.raises(UnreadableError, match=cause):
        read_scan(path)


@pytest.mark.parametrize("suffix", [".mha", ".nrrd"])
def test_vectors_and_labels_are_no_scans(tmp_path, suffix):
    sitk.WriteImage(sitk.Image([8, 8, 8], sitk.sitkVectorUInt8, 3), tmp_path / f"a{suffix}")
    with pytest.raises(UnreadableError, match="colours"):
        read_scan(tmp_path)
    path = write_with_itk(tmp_path / f"mask{suffix}", HU < -500)
    with pytest.raises(MaskError):
        read_scan(path)
    np.testing.assert_array_equal(read_mask(path), HU < -500)


@pytest.mark.parametrize(
    ("suffix", "field", "note"),
    [(".mha", b"DimSize = ", b"Name = Zorn\n"), (".nrrd", b"sizes: ", b"Name:=Zorn\n")],
)
def test_no_header_text_gets_out(tmp_path, suffix, field, note, capfd, recwarn):
    path = write_with_itk(tmp_path / f"a{suffix}", HU)
    edit_header(path, field, note + field)
    scan = read_scan(path)
    mask = gzip.decompress(scan.write_mask(HU > 0, tmp_path / "mask").read_bytes())
    edit_header(path, field, field + b"Zorn ")
    with pytest.raises(UnreadableError) as caught:
        read_scan(path)
    assert caught.value.__cause__ is None
    said = [scan, mask, caught.value, capfd.readouterr(), *(one.message for one in recwarn)]
    assert "Zorn" not in str(said)
