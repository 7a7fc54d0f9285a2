"""Masks as people save them give the region that was drawn, or a refusal that names them."""

import nrrd
import numpy as np
import pytest
from PIL import Image
from scipy import ndimage

from covnet.data.given_masks import attach_masks, read_masks, read_region, without_masks
from covnet.data.items import Item
from covnet.imaging import UnreadableError, find_scans, read_mask, read_scan
from tests.imaging.writers import write_with_itk
from tests.scans import chest_hu, ras_affine, write_nifti

HU = chest_hu((8, 64, 80))
Z, Y, X = np.ogrid[:8, :64, :80]
DRAWN = (np.hypot(Y - 30, X - 25) < 14) & (abs(Z - 4) < 3)
CORE = (np.hypot(Y - 30, X - 25) < 6) & (Z == 4)
OTHER = (np.hypot(Y - 30, X - 60) < 9) & (abs(Z - 4) < 3)
PLANE = DRAWN[4]
BLACK, WHITE, RED = (0, 0, 0), (255, 255, 255), (255, 0, 0)
COLOUR_MAP = (253, 231, 36), (68, 1, 84)


def painted(region, background):
    return Image.fromarray(np.where(PLANE[..., None], np.uint8(region), np.uint8(background)))


def only_item(folder):
    items = [Item(source, "") for source in find_scans(folder).sources]
    [item] = without_masks(attach_masks(items))
    return item


@pytest.mark.parametrize("name", ["a.png", "a.jpg", "a.gif", "a.webp"])
@pytest.mark.parametrize(
    "colours",
    [(WHITE, BLACK), (RED, BLACK), (RED, WHITE), COLOUR_MAP, ((200,) * 3, (30,) * 3)],
    ids=str,
)
def test_any_colours_give_the_drawn_pixels(tmp_path, name, colours):
    painted(*colours).save(tmp_path / name)
    wrong = (read_mask(tmp_path / name)[0].numpy() > 0) != PLANE
    assert wrong.sum() <= (0 if name.endswith((".png", ".gif")) else 0.01 * PLANE.sum())


@pytest.mark.parametrize("colours", [((0, 0, 1), BLACK), ((*BLACK, 255), (*WHITE, 0))], ids=str)
def test_a_region_without_luma_is_not_lost(tmp_path, colours):
    painted(*colours).save(tmp_path / "a.png")
    np.testing.assert_array_equal(read_mask(tmp_path / "a.png")[0] > 0, PLANE)


@pytest.mark.parametrize("quality", [40, 95, 100])
def test_a_jpeg_that_was_converted_to_png(tmp_path, quality):
    Image.fromarray(PLANE * np.uint8(255)).save(tmp_path / "a.jpg", quality=quality)
    Image.open(tmp_path / "a.jpg").save(tmp_path / "a.png")
    np.testing.assert_array_equal(read_mask(tmp_path / "a.png")[0], PLANE * 255)


@pytest.mark.parametrize("order", [1, 3])
@pytest.mark.parametrize("shift", [(0, 0.3, 0.2), (0.3, 0, 0)])
@pytest.mark.parametrize(("top", "dtype"), [(1, "f4"), (1 / 255, "f4"), (255, "i2"), (100, "f4")])
def test_an_interpolated_volume_gives_the_drawn_voxels(tmp_path, order, shift, top, dtype):
    values = ndimage.shift(DRAWN * float(top), shift, order=order).astype(dtype)
    np.testing.assert_array_equal(read_mask(write_nifti(tmp_path / "a.nii", values)) > 0, DRAWN)


@pytest.mark.parametrize("values", [(1, 2, 3), (85, 255, 170), (1, 255, 2), (1000, 7, 40)], ids=str)
def test_exact_labels_are_kept_and_one_can_be_chosen(tmp_path, values):
    labels = np.select([CORE, DRAWN, OTHER], values).astype(np.int16)
    path = write_nifti(tmp_path / "a.nii", labels)
    np.testing.assert_array_equal(read_mask(path), labels)
    np.testing.assert_array_equal(read_mask(path, label=values[2]) > 0, OTHER)


def test_labels_that_were_divided_by_255_or_lie_on_air(tmp_path):
    labels = np.select([DRAWN, OTHER], [1, 3])
    for values in (labels / 255, np.where(labels, labels, -1024)):
        path = write_nifti(tmp_path / "a.nii", values.astype("f4"))
        np.testing.assert_array_equal(read_mask(path), labels)


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        (HU, "holds an image"),
        (ndimage.shift(DRAWN * 3.0 + OTHER, (0, 0.3, 0.3)), "several labels"),
        (DRAWN + 1, "no background"),
    ],
    ids=["ct", "blurred labels", "no zero"],
)
def test_a_volume_that_does_not_show_what_was_drawn_is_refused(tmp_path, values, cause):
    with pytest.raises(UnreadableError, match=rf"a\.nii.*{cause}"):
        read_mask(write_nifti(tmp_path / "a.nii", values.astype("f4")))


@pytest.mark.parametrize(
    ("masks", "cause"),
    [
        ({"a_lesions.png": ~PLANE * np.uint8(255)}, "inverted"),
        ({"a_lesions.jpg": PLANE * np.uint8(2)}, "JPEG has destroyed"),
        ({"a_lesions.png": PLANE, "a_lesions.bmp": PLANE}, "Move one of the two"),
    ],
)
def test_an_image_that_does_not_show_what_was_drawn_is_refused(tmp_path, masks, cause):
    for name, pixels in (masks | {"a.png": HU[0].astype(np.uint8)}).items():
        Image.fromarray(pixels).save(tmp_path / name)
    with pytest.raises(UnreadableError, match=f"a_lesions.*{cause}"):
        read_masks(only_item(tmp_path), read_scan(tmp_path / "a.png"))


def write_segmentation(path, layers, segments):
    """Write as 3D Slicer does: cropped to what is marked, with any layers on the first axis."""
    affine = np.diag([-1, -1, 1, 1]) @ ras_affine()
    header = {
        "space": "left-posterior-superior",
        "space directions": affine[:3, :3].T,
        "space origin": (affine @ [1, 10, 5, 1])[:3],
        "kinds": ["domain"] * 3,
    }
    voxels = np.stack(layers).astype(np.uint8)[:, 1:, 10:50, 5:75]
    if len(layers) > 1:
        header["space directions"] = np.vstack([[np.nan] * 3, header["space directions"]])
        header["kinds"] = ["list", *header["kinds"]]
    for number, fields in enumerate(segments):
        header |= {f"Segment{number}_{key}": value for key, value in fields.items()}
    nrrd.write(str(path), voxels if len(layers) > 1 else voxels[0], header)


def segment(layer, value):
    return {"Name": "Doe", "Layer": layer, "LabelValue": value}


@pytest.mark.parametrize(
    ("layers", "segments", "by_label"),
    [
        ([DRAWN + 5 * OTHER], [segment(0, 1), segment(0, 5)], {1: DRAWN, 5: OTHER}),
        (
            [DRAWN + 2 * OTHER, CORE],
            [segment(0, 1), segment(1, 1), segment(0, 2)],
            {1: DRAWN, 2: CORE, 3: OTHER},
        ),
        ([DRAWN, CORE, OTHER], [{"Name": "Doe"}] * 3, {1: DRAWN, 2: CORE, 3: OTHER}),
        ([DRAWN + 2 * OTHER, 7 * CORE], [], {1: DRAWN, 2: OTHER, 7: CORE}),
    ],
    ids=["one layer", "overlapping", "before version 4.11", "no metadata"],
)
def test_a_segmentation_from_slicer_is_found_and_a_label_chooses(
    tmp_path, layers, segments, by_label
):
    scan = read_scan(write_nifti(tmp_path / "a.nii", HU))
    write_segmentation(tmp_path / "a_lesions.seg.nrrd", layers, segments)
    item = only_item(tmp_path)
    for label, region in ({None: DRAWN | OTHER} | by_label).items():
        np.testing.assert_array_equal(read_region(item, scan, "lesions", label), region)


def test_the_companions_of_a_mask_are_not_taken_for_it(tmp_path):
    scan = read_scan(write_nifti(tmp_path / "a.nii", HU))
    write_with_itk(tmp_path / "a_lungs.mhd", DRAWN)
    (tmp_path / "a_lungs.json").write_text("{}")
    np.testing.assert_array_equal(read_masks(only_item(tmp_path), scan)["lungs"], DRAWN)
