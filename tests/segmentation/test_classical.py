import pytest
import torch
import torch.nn.functional as F

from covnet.imaging import read_mask, read_scan
from covnet.segmentation import fuzzy_lungs, lung_box, threshold_lungs


@pytest.fixture(params=[threshold_lungs, fuzzy_lungs])
def find(request):
    return request.param


def test_finds_a_phantoms_lungs(find, phantom, dice):
    masks = find(phantom.slices)
    assert (masks.shape, masks.dtype) == (phantom.slices.shape, torch.bool)
    assert dice(masks[:, 0], phantom.lungs) > 0.92


def test_a_slice_does_not_depend_on_its_batch(find, phantom):
    alone = torch.cat([find(one) for one in phantom.slices.split(1)])
    assert torch.equal(find(phantom.slices.repeat(3, 1, 1, 1)), alone.repeat(3, 1, 1, 1))


@pytest.mark.parametrize(("margin", "grey"), [(0, 0), (20, 0.0), (20, 1.0)])
def test_lungs_that_touch_the_border_survive(find, chest, dice, margin, grey):
    image, lungs = chest()
    rows, columns = lung_box(lungs, margin=0)
    padding = (margin,) * 4
    cropped = F.pad(image[..., rows, columns], padding, value=grey)
    assert dice(find(cropped)[0, 0], F.pad(lungs[rows, columns], padding)) > 0.96


def test_air_within_a_table_is_not_lung(find, chest, dice):
    image, lungs = chest()
    image[..., 128:150, 30:130] = 0.9
    image[..., 133:145, 35:125] = 0.22
    mask = find(image)[0, 0]
    assert not mask[120:].any()
    assert dice(mask, lungs) > 0.96


def test_air_within_a_frame_is_not_lung(find, chest, dice):
    image, lungs = chest()
    framed = F.pad(image[..., 3:-3, 3:-3], (3,) * 4, value=0.9)
    assert dice(find(framed)[0, 0], lungs) > 0.96


def test_vessels_are_filled_and_the_mediastinum_is_not(find, chest, ellipse):
    image, _ = chest()
    vessel = ellipse(0.45, 0.32, 0.03, 0.03)
    image[0, 0, vessel] = 0.88
    mask = find(image)[0, 0]
    assert mask[vessel].all()
    assert not mask[:, 76:84].any()


@pytest.mark.parametrize("tissue", [0.4, 0.8])
def test_fuzzy_mask_holds_where_bone_takes_the_brightest_cluster(chest, ellipse, dice, tissue):
    image, lungs = chest()
    image = ((image - 0.2) * tissue / 0.68).clamp(0, 1)
    image[0, 0, ellipse(0.64, 0.5, 0.08, 0.07)] = 1.0
    assert dice(fuzzy_lungs(image)[0, 0], lungs) > 0.95


@pytest.mark.parametrize("grey", [0.0, 0.3, 1.0])
@pytest.mark.parametrize("shape", [(2, 1, 40, 70), (1, 1, 1, 1), (0, 1, 8, 8)])
def test_a_blank_has_an_empty_mask(find, grey, shape):
    assert torch.equal(find(torch.full(shape, grey)), torch.zeros(shape, dtype=torch.bool))


@pytest.mark.parametrize("bad", [torch.rand(1, 3, 8, 8), torch.ones(1, 1, 8, 8, dtype=torch.uint8)])
def test_rejects_other_shapes_and_types(find, bad):
    with pytest.raises(ValueError, match=r"\(B, 1, H, W\)"):
        find(bad)


@pytest.mark.gpu
def test_stays_on_the_device(find, phantom):
    assert torch.equal(find(phantom.slices.cuda()), find(phantom.slices).cuda())


def test_dice_on_real_slices(find, real_data, dice):
    folder = real_data / "lesions" / "test"
    scores = []
    for image in sorted((folder / "images").iterdir()):
        truth = read_mask(next((folder / "lungs").glob(f"{image.stem}.*")))
        scores.append(dice(find(read_scan(image).slices).squeeze(), truth.squeeze() > 0))
    assert len(scores) == 48
    assert sum(scores) / len(scores) >= 0.88
