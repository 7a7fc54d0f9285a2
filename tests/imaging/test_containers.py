"""Containers that people bring, and headers that are easy to misread."""

import shutil
import tempfile
from zipfile import ZIP_DEFLATED, ZipFile

import nrrd
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from PIL import Image

from covnet.imaging import ReadOptions, UnreadableError, archives, find_scans, read_mask, read_scan
from tests.imaging.chests import whole_chest
from tests.imaging.compression import recompress
from tests.imaging.writers import write_with_itk
from tests.scans import chest_hu, write_dicom, write_disc, write_nifti

CHEST, HU = whole_chest(), chest_hu()
ONE_STUDY = {"StudyInstanceUID": "1.2", "PatientID": "4711"}


def assert_reads(path, hu):
    np.testing.assert_array_equal(read_scan(path).hu[:, 0], hu)


def write_pages(path, pages):
    first, *rest = map(Image.fromarray, pages)
    first.save(path, save_all=True, append_images=rest)


@pytest.mark.parametrize("name", ["a.npy", "turned.npy", "a.tif"])
def test_an_array_is_turned_upright_and_gets_its_mask_back(name, tmp_path):
    path, stored = tmp_path / name, CHEST[::-1].T if "turned" in name else CHEST
    np.save(path, stored) if "npy" in name else write_pages(path, np.uint16(CHEST + 1024))
    assert_reads(path, CHEST)
    scan = read_scan(path)
    assert scan.spacing is None
    mask = scan.write_mask(CHEST < -500, tmp_path / "mask")
    assert sitk.GetArrayFromImage(sitk.ReadImage(mask)).T.shape == stored.shape
    np.testing.assert_array_equal(read_mask(mask, scan), CHEST < -500)


def test_an_array_without_clear_anatomy_needs_its_orientation(tmp_path):
    np.save(path := tmp_path / "a.npy", HU)
    with pytest.raises(UnreadableError, match="--orientation"):
        read_scan(path)
    np.testing.assert_array_equal(read_scan(path, ReadOptions(orientation="IPL")).hu[:, 0], HU)


def test_pickled_huge_and_uneven_arrays_are_refused(tmp_path):
    np.save(tmp_path / "a.npy", np.array([{}], object))
    np.lib.format.open_memmap(tmp_path / "b.npy", "w+", np.uint8, (3000, 512, 512))
    write_pages(tmp_path / "c.tif", [np.zeros((n, 9), np.uint8) for n in (9, 8)])
    for name, cause in {"a.npy": "of numbers", "b.npy": "limit", "c.tif": "differ"}.items():
        with pytest.raises(UnreadableError, match=cause):
            read_scan(tmp_path / name)


@pytest.fixture
def disc(tmp_path):
    """A disc of one study, whose first series is a localiser."""
    write_dicom(tmp_path / "scout", HU[:2], ImageType=["LOCALIZER"], SeriesNumber=1, **ONE_STUDY)
    write_dicom(tmp_path / "files", HU, **ONE_STUDY)
    return write_disc(tmp_path / "disc", [*tmp_path.glob("scout/*"), *tmp_path.glob("files/*")])


@pytest.mark.parametrize(
    "rename",
    [str, str.lower, "{}.;1".format, lambda name: name if name == "DICOMDIR" else f"anon{name}"],
    ids=["as burnt", "lower case", "ISO 9660 versions", "renamed by an anonymiser"],
)
def test_a_disc_gives_only_its_scan(disc, rename):
    for file in [path for path in disc.rglob("*") if path.is_file()]:
        file.rename(file.with_name(rename(file.name)))
    for path in (disc, disc / rename("DICOMDIR"), shutil.make_archive(f"{disc}s", "zip", disc)):
        result = find_scans(path)
        assert (len(result.sources), result.failed) == (1, [])
        assert_reads(path, HU)


def test_a_viewers_sample_series_is_not_on_the_disc(disc):
    write_dicom(disc / "VIEWER/SAMPLE", HU + 1)
    assert_reads(disc, HU)


def test_a_disc_may_lack_a_whole_series_and_not_a_part_of_one(disc):
    scout, series = sorted(disc.glob("PT*/ST*/SE*"))
    shutil.rmtree(scout)
    assert_reads(disc, HU)
    max(series.iterdir()).unlink()
    with pytest.raises(UnreadableError, match=r"DICOMDIR: It lists 6 files.* only 5"):
        read_scan(disc)


def test_a_stray_index_hides_no_scan(disc, tmp_path):
    write_nifti(tmp_path / "other/a.nii", HU)
    shutil.copy(disc / "DICOMDIR", tmp_path / "other")
    assert_reads(tmp_path / "other", HU)


def test_archives_are_read_know_their_patient_and_leave_nothing_behind(tmp_path, monkeypatch):
    for name in "ab":
        write_dicom(tmp_path / f"files/{name}/ct", HU, PatientID="4711")
        shutil.make_archive(tmp_path / f"in/{name}", "zip", tmp_path / f"files/{name}")
    with ZipFile(tmp_path / "in/a.zip", "a") as archive:
        archive.writestr("../../escaped.txt", "text")
    (scratch := tmp_path / "deep/er").mkdir(parents=True)
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    first, second = find_scans(tmp_path / "in").sources
    assert first.patient == second.patient == find_scans(tmp_path / "files").sources[0].patient
    assert_reads(first, HU)
    assert list((tmp_path / "deep").rglob("*")) == [scratch]


@pytest.mark.parametrize(
    ("members", "cause"),
    [
        ({"a.dcm": bytes(2000)}, "more than"),
        ({"a.zip": b""}, "archive of archives"),
        ({"a.png": b"", "b.png": b""}, "2 scans, such as a.png and b.png"),
        ({"a.txt": b""}, "no scan"),
        ({"a.nii": b"x"}, "damaged"),
    ],
)
def test_a_refusal_names_the_archive(members, cause, tmp_path, monkeypatch):
    monkeypatch.setattr(archives, "_MAX_BYTES", 1000)
    with ZipFile(path := tmp_path / "a.zip", "w", ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    with pytest.raises(UnreadableError, match=cause) as refusal:
        read_scan(path)
    assert refusal.value.path == path


def test_a_viewers_logo_is_not_the_scan_of_an_archive(tmp_path):
    np.save(volume := tmp_path / "ct.npy", whole_chest())
    with ZipFile(path := tmp_path / "disc.zip", "w") as archive:
        archive.write(volume, "ct.npy")
        archive.writestr("viewer/logo.png", b"")
    assert read_scan(find_scans(path).sources[0]).hu.equal(read_scan(volume).hu)


@pytest.mark.parametrize("tag", ["NominalPercentageOfCardiacPhase", "TemporalPositionIdentifier"])
def test_phases_are_never_mixed(tag, tmp_path):
    for phase in (0, 1):

        def edit(data, index, phase=phase):
            data.InstanceNumber = 2 * index + (phase + index // 2) % 2
            data.SOPInstanceUID = pydicom.uid.generate_uid()

        write_dicom(tmp_path, HU + phase, name=f"{phase}-{{}}", edit=edit, **{tag: 40 + phase})
    assert_reads(tmp_path, HU)


def test_padding_after_compressed_pixels_is_no_damage(tmp_path):
    for file in write_dicom(tmp_path, HU):
        recompress(file, "RLELossless")
        data = pydicom.dcmread(file)
        data.DataSetTrailingPadding = bytes(20_000)
        data.save_as(file)
    assert_reads(tmp_path, HU)


@pytest.mark.parametrize(
    "tags",
    [{"ImageType": ["DERIVED", "AXIAL", "MAT_MODIFIED"]}, {"RescaleType": "HU_MOD"}],
)
def test_material_modified_images_are_no_plain_ct(tags, tmp_path):
    write_dicom(tmp_path, HU, **tags)
    with pytest.raises(UnreadableError, match="not in HU"):
        read_scan(tmp_path)


@pytest.mark.parametrize(("unit", "size"), [("mm", 1), ("cm", 10), ("m", 1000), ("microns", 1e-3)])
def test_nrrd_has_units_of_length(unit, size, tmp_path):
    header = {"space": "LPS", "space directions": np.diag([2, 3, -5]) / size}
    nrrd.write(str(path := tmp_path / "a.nrrd"), HU.T, header | {"space units": [unit] * 3})
    assert read_scan(path).spacing == pytest.approx((5, 3, 2))


@pytest.mark.parametrize(
    "change",
    [
        lambda text: text.replace(b"DimSize", b"ElementByteOrderMSB = True\nDimSize"),
        lambda text: text.replace(b" = ", b": ", 12),
        lambda text: text + b"\0\1 the end",
    ],
)
def test_metaimage_is_read_as_itk_reads_it(change, tmp_path):
    path = write_with_itk(tmp_path / "a.mha", HU, axes="LPI")
    path.write_bytes(change(path.read_bytes()))
    assert_reads(path, sitk.GetArrayFromImage(sitk.ReadImage(path)))


@pytest.mark.parametrize("dtype", ["<i2", ">i2", ">f4"])
def test_a_compressed_nrrd_has_either_byte_order(dtype, tmp_path):
    header = {"space": "LPS", "space directions": np.diag([2, 3, -5])}
    for encoding in ("raw", "gzip"):
        file = str(tmp_path / f"{encoding}.nrrd")
        nrrd.write(file, HU.T.astype(dtype), header | {"encoding": encoding})
    raw, packed = (read_scan(tmp_path / f"{name}.nrrd").slices for name in ("raw", "gzip"))
    assert raw.equal(packed)
