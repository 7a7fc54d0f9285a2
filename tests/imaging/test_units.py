import numpy as np
import pytest
from jsonargparse import ArgumentParser
from PIL import Image

from covnet.data.phantom import draw_patient
from covnet.errors import CovnetError
from covnet.imaging import MaskError, ReadOptions, UnreadableError, read_scan
from tests.imaging.chests import whole_chest
from tests.runs import phantom_hu
from tests.scans import write_dicom, write_nifti

HU = whole_chest().astype(np.int32)


def window(hu, low, high):
    return ((hu.clip(low, high) - low) / (high - low)).astype(np.float32)


def by_extremes(hu):
    return window(hu, hu.min(), hu.max())


def padded(hu, value):
    return np.pad(hu, [(0, 0), (12, 12), (0, 0)], constant_values=value)


@pytest.fixture
def read(tmp_path):
    return lambda values, *options: read_scan(write_nifti(tmp_path / "a.nii", values), *options)


@pytest.mark.parametrize("hu", [HU, HU.clip(min=-1000), padded(HU, -1024), padded(HU, -3024)])
@pytest.mark.parametrize("offset", [1000, 1024, 2048, 8192, 32768, -1024, 777, 3024, -300])
def test_any_offset_is_removed_and_reported(read, hu, offset):
    scan = read(hu + offset)
    np.testing.assert_array_equal(scan.hu[:, 0], hu.clip(min=-1024))
    assert scan.notes == (f"An offset of {offset} was removed from the values to get HU.",)


@pytest.mark.parametrize(
    ("stored", "hu"),
    [
        (HU.astype(np.uint16), HU),
        (HU % 4096, HU),
        ((HU + 32768).astype(np.int16), HU),
        (padded(HU + 1024, -2000).astype(np.uint16), padded(HU, -1024)),
    ],
)
def test_values_that_a_cast_wrapped_are_restored(read, stored, hu):
    scan = read(stored)
    np.testing.assert_array_equal(scan.hu[:, 0], hu)
    assert "wrapped" in scan.notes[0]


@pytest.mark.parametrize("offset", [0, 1024])
def test_metal_is_not_taken_for_wrapped_air(read, tmp_path, offset):
    hu = HU.copy()
    hu[5:9, 60:66, 45:51] = np.random.default_rng(0).integers(2000, 3500, (4, 6, 6)).clip(max=3071)
    np.testing.assert_array_equal(read(hu + offset).hu[:, 0], hu)
    write_dicom(tmp_path / "series", hu)
    np.testing.assert_array_equal(read_scan(tmp_path / "series").hu[:, 0], hu)


@pytest.mark.parametrize(
    ("stored", "tolerance"),
    [
        (by_extremes(HU), 0),
        (by_extremes(padded(HU, -3024))[:, 12:-12], 0),
        (((HU - HU.mean()) / HU.std()).astype(np.float32), 0),
        (window(HU, -1000, 400), 0),
        (HU * 2, 0),
        ((by_extremes(HU) * 255).round().astype(np.uint8), 12),
        ((by_extremes(HU) * 4095).round().astype(np.uint16), 6),
    ],
)
def test_scaled_volumes_are_recovered_if_the_lungs_hold_detail(read, stored, tolerance):
    scan = read(stored)
    np.testing.assert_allclose(scan.hu[:, 0].clip(-1000, 250), HU.clip(-1000, 250), atol=tolerance)
    assert "scaled" in scan.notes[0]


@pytest.mark.parametrize(
    ("stored", "cause"),
    [
        (window(HU, -160, 240), "lungs are flat black"),
        ((window(HU, -160, 240) * 255).astype(np.uint8), "lungs are flat black"),
        (window(HU, -500, 1300), "lungs are flat black"),
        (HU.clip(-160, 240), "lungs are flat black"),
        (HU.clip(min=0).astype(np.uint16), "lungs are flat black"),
        ((HU - 1024).clip(min=-1024), "lungs are flat black"),
        (HU.astype(np.uint8), "neither"),
        (whole_chest(noise=30).astype(np.uint8), "cast to 8 bits"),
        (-HU, "inverted"),
        ((by_extremes(padded(HU, -32768)) * 255).astype(np.uint8), "neither"),
    ],
)
def test_volumes_that_have_lost_the_lungs_are_refused(read, stored, cause):
    with pytest.raises(UnreadableError, match=f"{cause}.*Export the CT in HU") as caught:
        read(stored)
    assert not isinstance(caught.value, MaskError)


@pytest.mark.parametrize("ends", [(-1250, 250), (-1350, 150), (-1200, 0), (-1000, 200)])
def test_a_volume_in_any_lung_window_is_kept_as_it_is(read, ends):
    grey = (window(HU, *ends) * 255).astype(np.uint8)
    scan = read(grey)
    assert (scan.hu, scan.notes) == (None, ())
    np.testing.assert_array_equal(scan.slices[:, 0], grey / np.float32(255))


@pytest.mark.parametrize("seed", range(6))
def test_the_phantoms_are_read_as_they_are_written(read, seed):
    drawing = {"diseased": seed % 2 == 1, "slices": seed + 1, "size": 48 + seed // 3 * 16}
    hu, grey = phantom_hu(seed, **drawing), draw_patient(seed, **drawing).slices
    np.testing.assert_array_equal(read(hu).hu[:, 0], hu)
    np.testing.assert_array_equal(read(grey).slices[:, 0], grey / np.float32(255))


@pytest.mark.parametrize("offset", [0, 1024, 32768])
def test_a_crop_with_little_air_reads_like_the_rest_of_its_scan(tmp_path, read, offset):
    crop = HU[:, 22:74, 14:82]
    assert (crop[-1] < -500).mean() < 0.05
    np.testing.assert_array_equal(read(crop[-2:] + offset).hu[:, 0], crop[-2:])
    for plane in crop:
        Image.fromarray(plane + offset).save(tmp_path / "a.tif")
        np.testing.assert_array_equal(read_scan(tmp_path / "a.tif").hu[0, 0], plane)


def test_a_heart_full_of_contrast_agent_is_no_offset(read, tmp_path):
    noise = np.random.default_rng(0).integers(-30, 31, (8, 64, 64))
    hu = noise + np.where(np.hypot(*np.mgrid[-32:32, -32:32]) < 22, 280, -770)
    write_dicom(tmp_path / "series", hu)
    np.testing.assert_array_equal(read_scan(tmp_path / "series").hu[:, 0], hu)
    with pytest.raises(UnreadableError, match="neither"):
        read(hu.astype(np.int16))


def test_one_image_is_not_shifted_by_an_estimate(tmp_path):
    Image.fromarray(HU[10] + 1777).save(tmp_path / "a.tif")
    with pytest.raises(UnreadableError, match="unusual offset, about 1777"):
        read_scan(tmp_path / "a.tif")


@pytest.mark.parametrize("intercept", [0, -2048])
def test_a_wrong_intercept_is_noticed(tmp_path, intercept):
    write_dicom(tmp_path, HU, RescaleIntercept=intercept)
    scan = read_scan(tmp_path)
    np.testing.assert_array_equal(scan.hu[:, 0], HU)
    assert f"offset of {intercept + 1024}" in scan.notes[0]


@pytest.mark.parametrize("labels", [(0, 0), (1, 2), (255, 255), (30, 117), (1000, 2000)])
def test_labels_are_a_mask(read, labels):
    with pytest.raises(MaskError, match="mask of labels"):
        read(np.select([HU > 150, HU > -500], labels).astype(np.int16))


def test_no_values_raise_anything_but_a_refusal(read):
    rng, outcomes = np.random.default_rng(0), set()
    for _ in range(150):
        shape = rng.choice([1, 2, 9, 30], 3)
        levels = rng.normal(0, 1, rng.choice([1, 2, 3, 500])) * 10.0 ** rng.integers(-3, 7)
        values = rng.choice(np.abs(levels) if rng.random() < 0.5 else levels.round(), shape)
        try:
            slices = read(values.astype(np.float32)).slices
            outcomes.add(bool(slices.min() >= 0 and slices.max() <= 1))
        except UnreadableError:
            outcomes.add("refused")
    assert outcomes == {True, "refused"}


def test_the_window_is_a_setting(tmp_path, read):
    parser = ArgumentParser()
    parser.add_argument("--reading", type=ReadOptions)
    options = parser.instantiate(parser.parse_args(["--reading.window=[-1000,400]"])).reading
    assert options == ReadOptions(window=[-1000.0, 400])
    write_dicom(tmp_path / "series", HU)
    Image.fromarray(HU[5]).save(tmp_path / "a.tif")
    scans = [read(HU, options), *(read_scan(tmp_path / x, options) for x in ("series", "a.tif"))]
    for scan, hu in zip(scans, [HU, HU, HU[5:6]], strict=True):
        np.testing.assert_allclose(scan.slices[:, 0], window(hu, -1000, 400), atol=1e-6)
        np.testing.assert_array_equal(scan.hu[:, 0], hu)
    assert "keeps its own window" in read(window(HU, -1250, 250), options).notes[0]


@pytest.mark.parametrize(
    "ends", [(250, -1250), (0, 0), (-2000, -1024), (0,), "ab", (0.5, 9), (0, np.inf), None]
)
def test_a_bad_window_is_refused(ends):
    with pytest.raises(CovnetError, match=r"--data\.reading\.window="):
        ReadOptions(window=ends)


@pytest.mark.parametrize(("offset", "is_estimate"), [(0, False), (1024, False), (1300, True)])
def test_hu_are_estimates_only_after_an_unusual_offset(offset, is_estimate, tmp_path):
    write_nifti(tmp_path / "scan.nii.gz", phantom_hu(0) + offset)
    assert read_scan(tmp_path / "scan.nii.gz").hu_estimated == is_estimate
