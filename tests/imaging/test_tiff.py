"""TIFF as ImageJ, Bio-Formats, Pillow and tifffile write it."""

import numpy as np
import pytest
import tifffile
from PIL import Image

from covnet.imaging import ReadOptions, UnreadableError, read_mask, read_scan
from tests.scans import chest_hu

HU = chest_hu()
GREY = np.round(np.interp(HU, [-1250, 250], [0, 255])).astype(np.uint8)
UPRIGHT = ReadOptions(orientation="IPL")
SPACING = (5, 0.8, 0.7)
TWICE = np.stack([HU, HU])


def imagej(axes="ZYX", unit="mm", size=1, **metadata):
    return {
        "imagej": True,
        "resolution": (size / 0.7, size / 0.8),
        "metadata": {"axes": axes, "spacing": 5 / size, "unit": unit, **metadata},
    }


def ome(axes="ZYX", scale=1, unit=None):
    sizes = {f"PhysicalSize{axis}": mm * scale for axis, mm in zip("ZYX", SPACING, strict=True)}
    units = {f"{key}Unit": unit for key in sizes if unit}
    return {"ome": True, "metadata": {"axes": axes} | sizes | units}


@pytest.mark.parametrize(
    ("values", "options", "spacing"),
    [
        ((HU + np.int32(32768)).astype("u2"), imagej(cf=0, c0=-32768.0, c1=1.0), SPACING),
        ((2 * HU + 2100).astype("u2"), imagej(cf=0, c0=-1050.0, c1=0.5), SPACING),
        (HU, imagej(unit="cm", size=10) | {"truncate": True}, SPACING),
        (HU, imagej(unit="pixel"), None),
        (HU, {"imagej": True}, None),
        (HU, ome(unit="mm"), SPACING),
        (HU, ome(scale=1000), SPACING),
        (HU, ome(), None),
        (HU, {"byteorder": ">", "compression": "zlib"}, None),
        (HU.astype("f8"), {"bigtiff": True}, None),
    ],
)
def test_a_stack_gives_its_hu_and_the_spacing_that_it_states(tmp_path, values, options, spacing):
    tifffile.imwrite(path := tmp_path / "a.tif", values, **options)
    scan = read_scan(path, UPRIGHT)
    np.testing.assert_array_equal(scan.hu[:, 0], HU)
    assert scan.spacing == (spacing and pytest.approx(spacing))
    np.testing.assert_array_equal(read_mask(scan.write_mask(HU < 0, path), scan), HU < 0)


@pytest.mark.parametrize("options", [{"byteorder": ">", "compression": "zlib"}, {"bigtiff": True}])
def test_one_deep_slice(tmp_path, options):
    tifffile.imwrite(tmp_path / "a.tif", HU[0], **options)
    np.testing.assert_array_equal(read_scan(tmp_path / "a.tif").hu[0, 0], HU[0])


def test_pages_that_were_appended_and_a_thumbnail(tmp_path):
    with tifffile.TiffWriter(path := tmp_path / "a.tif") as file:
        for plane in HU:
            file.write(plane)
        file.write(GREY[0, ::4, ::4], subfiletype=1)
    np.testing.assert_array_equal(read_scan(path, UPRIGHT).hu[:, 0], HU)


@pytest.mark.parametrize("mode", ["L", "LA", "P", "RGB", "RGBA", "CMYK"])
def test_a_stack_in_any_mode_gives_the_same_grey(tmp_path, mode):
    first, *rest = (Image.fromarray(plane).convert(mode) for plane in GREY)
    first.save(path := tmp_path / "a.tif", save_all=True, append_images=rest)
    np.testing.assert_array_equal((read_scan(path, UPRIGHT).slices[:, 0] * 255).round(), GREY)


@pytest.mark.parametrize(
    ("values", "options"),
    [
        (TWICE, imagej("TZYX")),
        (TWICE.swapaxes(0, 1), imagej("ZCYX")),
        (HU[:2], imagej("CYX")),
        (TWICE, ome("TZYX")),
        (TWICE, {}),
    ],
)
def test_time_points_and_channels_are_never_mixed(tmp_path, values, options):
    tifffile.imwrite(tmp_path / "a.tif", values, **options)
    with pytest.raises(UnreadableError, match="several time points, channels or stacks"):
        read_scan(tmp_path / "a.tif", UPRIGHT)


@pytest.mark.parametrize(
    "options", [{}, {"metadata": None, "compression": "zlib"}, imagej(), ome()]
)
@pytest.mark.parametrize("share", [0.001, 0.3, 0.6])
@pytest.mark.parametrize("values", [HU, GREY], ids=["16 bits", "8 bits"])
@pytest.mark.filterwarnings("ignore:Corrupt EXIF", "ignore:Truncated File")
def test_a_truncated_stack_is_not_a_shorter_scan(tmp_path, caplog, values, options, share):
    tifffile.imwrite(path := tmp_path / "a.tif", values, **options)
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    with pytest.raises(UnreadableError, match=r"a\.tif.*(damaged|missing)"):
        read_scan(path, UPRIGHT)
    assert not caplog.records


def test_an_image_with_a_thumbnail_or_a_broken_private_tag_is_read(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.tif") as file:
        file.write(GREY[0])
        file.write(GREY[0, ::4, ::4], subfiletype=1)
    tifffile.imwrite(path := tmp_path / "b.tif", GREY[0], extratags=[(65000, "H", 1, 7)])
    path.write_bytes(path.read_bytes().replace(b"\xe8\xfd\x03\0", b"\xe8\xfd\x63\0", 1))
    for name in ("a.tif", "b.tif"):
        np.testing.assert_array_equal(
            (read_scan(tmp_path / name).slices[0, 0] * 255).round(), GREY[0]
        )
