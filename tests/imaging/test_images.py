import pickle
import struct
import zlib

import cv2
import numpy as np
import pytest
import torch
from PIL import ExifTags, Image, ImageCms

from covnet.errors import CovnetError
from covnet.imaging import find_scans, read_mask, read_scan
from tests.scans import chest_hu

HU = chest_hu()[0].clip(min=-1024)
WINDOWED = np.interp(HU, [-1250, 250], [0, 1])
GREY = np.round(WINDOWED * 255).astype(np.uint8)


def grey_levels(path):
    return (read_scan(path).slices[0, 0] * 255).round().numpy()


@pytest.mark.parametrize("mode", ["L", "LA", "P", "RGB", "RGBA"])
@pytest.mark.parametrize("name", ["71% a.PNG", "a.tiff"])
def test_every_mode_gives_the_same_grey(tmp_path, mode, name):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    Image.fromarray(GREY).convert(mode).save(tmp_path / name, icc_profile=profile)
    np.testing.assert_array_equal(grey_levels(tmp_path / name), GREY)


def test_a_palette_gives_its_colours_to_a_scan_and_its_indices_to_a_mask(tmp_path):
    image = Image.fromarray(np.array([[0, 1, 2]], np.uint8))
    image.putpalette([200] * 3 + [10] * 3 + [90] * 3)
    image.save(tmp_path / "a.png")
    assert grey_levels(tmp_path / "a.png").tolist() == [[200, 10, 90]]
    assert read_mask(tmp_path / "a.png").tolist() == [[[0, 1, 2]]]


def test_transparency_is_black(tmp_path):
    Image.fromarray(np.array([[[255, 0], [99, 255]]], np.uint8)).save(tmp_path / "a.png")
    assert grey_levels(tmp_path / "a.png").tolist() == [[0, 99]]


@pytest.mark.parametrize("name", ["a.png", "no_suffix"])
def test_the_content_decides_the_format(tmp_path, name):
    Image.fromarray(GREY).save(tmp_path / name, "JPEG", quality=100)
    np.testing.assert_allclose(grey_levels(tmp_path / name), GREY, atol=2)


@pytest.mark.parametrize(
    ("name", "values", "has_hu"),
    [
        ("8-bit.png", GREY.astype(np.uint16), False),
        ("12-bit.png", (WINDOWED * 4095).astype(np.uint16), False),
        ("16-bit.png", (WINDOWED * 65535).astype(np.uint16), False),
        ("12-bit-colour.png", np.dstack([WINDOWED * 4095] * 3).astype(np.uint16), False),
        ("12-bit-colour.tif", np.dstack([WINDOWED * 4095] * 3).astype(np.uint16), False),
        ("unit.tif", WINDOWED.astype(np.float32), False),
        ("hu.tif", HU, True),
        ("float-hu.tif", HU.astype(np.float32), True),
        ("plus-1024.png", (HU + 1024).astype(np.uint16), True),
        ("plus-32768.png", (HU.astype(int) + 32768).astype(np.uint16), True),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_deep_images_come_out_in_the_lung_window(tmp_path, name, values, has_hu):
    cv2.imwrite(tmp_path / name, values)
    scan = read_scan(tmp_path / name)
    np.testing.assert_allclose(scan.slices[0, 0], WINDOWED, atol=1 / 255)
    assert np.array_equal(scan.hu[0, 0], HU) if has_hu else scan.hu is None


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("name", ["a.png", "a.tif"])
def test_exif_turns_the_image_and_its_mask_alike(tmp_path, orientation, name):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    Image.fromarray(GREY).save(tmp_path / name, exif=exif)
    upright = cv2.imdecode(np.fromfile(tmp_path / name, np.uint8), cv2.IMREAD_GRAYSCALE)
    np.testing.assert_array_equal(grey_levels(tmp_path / name), upright)

    written = read_scan(tmp_path / name).write_mask(upright[None] % 2 == 1, tmp_path / "a.1_lungs")
    assert written == tmp_path / "a.1_lungs.png"
    np.testing.assert_array_equal(read_mask(written)[0], upright % 2 * 255)
    with Image.open(written) as mask, (tmp_path / name).open("rb") as file:
        np.testing.assert_array_equal(mask, np.array(Image.open(file)) % 2 * 255)


@pytest.mark.parametrize("mask", [torch.ones(1, 3, 3).bool(), torch.ones(1, *GREY.shape)])
def test_a_mask_that_does_not_fit_is_not_written(tmp_path, mask):
    Image.fromarray(GREY).save(tmp_path / "a.png")
    with pytest.raises(CovnetError, match="booleans of the scan's shape"):
        read_scan(tmp_path / "a.png").write_mask(mask, tmp_path / "mask")
    assert not (tmp_path / "mask.png").exists()


@pytest.mark.parametrize("name", ["a.png", "a.gif"])
def test_several_pages_are_refused(tmp_path, name):
    Image.fromarray(GREY).save(
        tmp_path / name, save_all=True, append_images=[Image.fromarray(~GREY)]
    )
    with pytest.raises(CovnetError, match="several pages"):
        read_scan(tmp_path / name)


@pytest.mark.parametrize("name", ["a.png", "a.jpg", "a.bmp", "a.webp"])
@pytest.mark.parametrize("share", [0, 0.02, 0.7])
def test_a_truncated_image_is_named(tmp_path, name, share):
    path = tmp_path / name
    Image.fromarray(GREY).save(path)
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * share)])
    with pytest.raises(CovnetError, match=f"{name}.*damaged") as caught:
        read_scan(path)
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("side", [9_000, 10_000, 100_000])
def test_a_huge_image_is_refused_from_its_header(tmp_path, side):
    path = tmp_path / "a.png"
    Image.fromarray(GREY).save(path)
    data = path.read_bytes()
    chunk = b"IHDR" + struct.pack(">II", side, side) + data[24:29]
    path.write_bytes(data[:12] + chunk + struct.pack(">I", zlib.crc32(chunk)) + data[33:])
    with pytest.raises(CovnetError, match="past the limit"):
        read_scan(path)


def test_published_originals_equal_their_grey_copies(real_data):
    copies = {one.path.name: one for one in find_scans(real_data / "sars-cov-2").sources}
    originals = find_scans(real_data / "sars-cov-2-originals").sources
    assert (len(copies), len(originals)) == (2481, 3)
    for one in originals:
        assert torch.equal(read_scan(one).slices, read_scan(copies[one.path.name]).slices)
