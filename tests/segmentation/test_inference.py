import pytest
import torch

from covnet.imaging import Canvas
from covnet.segmentation import lung_box, segment


@pytest.mark.parametrize("fit", ["stretch", "pad"])
def test_masks_land_on_the_scans_own_grid(grey_reader, scan, dice, fit):
    slices, lungs, lesions = scan
    unet = grey_reader
    found_lungs, found_lesions = segment(unet, Canvas(96, fit), slices)
    assert found_lungs.shape == found_lesions.shape == (6, 130, 160)
    assert dice(found_lungs, lungs) > 0.97
    # The reader takes all tissue for lesion, so this also shows that lesions stay within lungs.
    assert dice(found_lesions, lesions) > 0.75
    assert not (found_lesions & ~found_lungs).any()
    assert unet.training
    assert max(map(len, unet.seen)) < len(slices)


@pytest.mark.parametrize(("crop", "least", "most"), [(True, 0.45, 0.7), (False, 0.05, 0.15)])
def test_the_net_sees_a_crop_of_the_lungs(grey_reader, scan, crop, least, most):
    unet = grey_reader
    segment(unet, Canvas(64), scan[0], crop=crop)
    assert least < ((unet.seen[-1] - 0.4).abs() < 0.15).float().mean() < most


def test_gas_apart_from_the_lungs_is_dropped(grey_reader, scan):
    slices, lungs, _ = scan
    slices[4:, 0][lungs[4:]] = 0.9
    slices[5, 0, 60:68, 52:60] = 0.3
    found, _ = segment(grey_reader, Canvas(96), slices)
    assert found.flatten(1).any(1).tolist() == [True] * 4 + [False] * 2


def test_air_is_not_lung_even_if_the_net_says_so(grey_reader, scan, dice):
    slices, lungs, _ = scan
    found, _ = segment(grey_reader, Canvas(96), slices.clamp(min=0.3))
    assert dice(found, lungs) > 0.95


@pytest.mark.parametrize(
    ("grey", "run", "kept"), [(0.5, 1, True), (0.405, 1, False), (0.405, 3, True)]
)
def test_a_doubtful_lesion_needs_a_neighbour(grey_reader, scan, grey, run, kept):
    slices = scan[0]
    slices[2 : 2 + run, 0, 56:70, 92:106] = grey
    _, lesions = segment(grey_reader, Canvas(96), slices)
    assert lesions[2, 63, 99] == kept


def test_a_blank_gives_empty_masks(grey_reader):
    lungs, lesions = segment(grey_reader, Canvas(32), torch.zeros(1, 1, 20, 30))
    assert lungs.shape == (1, 20, 30)
    assert not (lungs | lesions).any()


def test_box_covers_every_slice_or_everything():
    lungs = torch.zeros(2, 10, 20, dtype=torch.bool)
    assert lung_box(lungs) == (slice(0, 10), slice(0, 20))
    lungs[0, 2, 5] = lungs[1, 6, 14] = True
    assert lung_box(lungs, margin=0) == (slice(2, 7), slice(5, 15))
    assert lung_box(lungs, margin=0.6) == (slice(0, 10), slice(0, 20))
