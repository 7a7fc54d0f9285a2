import pytest
import torch

from covnet.imaging import Canvas
from covnet.segmentation import UNet, UNetSpec, lung_box, segment


class GreyReader(UNet):
    """Marks by grey alone, so that the right masks are known: air is 0.05, lung 0.3, lesion 0.5."""

    def __init__(self):
        super().__init__(UNetSpec(depth=1, width=1))
        self.seen = []

    def forward(self, slices):
        assert not self.training
        self.seen.append(slices)
        return 200 * torch.cat([0.24 - (slices - 0.41).abs(), slices - 0.4], dim=1)


@pytest.fixture
def scan(ellipse):
    lungs = ellipse(0.4, 0.35, 0.15, 0.09) | ellipse(0.4, 0.62, 0.13, 0.09)
    lesions = ellipse(0.45, 0.35, 0.06, 0.05)
    picture = 0.05 + 0.85 * ellipse(0.42, 0.5, 0.3, 0.4) - 0.6 * lungs + 0.2 * lesions
    slices = picture[:130].repeat(6, 1, 1, 1)
    return slices, lungs[:130].repeat(6, 1, 1), lesions[:130].repeat(6, 1, 1)


@pytest.mark.parametrize("fit", ["stretch", "pad"])
def test_masks_land_on_the_scans_own_grid(scan, dice, fit):
    slices, lungs, lesions = scan
    unet = GreyReader()
    found_lungs, found_lesions = segment(unet, Canvas(96, fit), slices)
    assert found_lungs.shape == found_lesions.shape == (6, 130, 160)
    assert dice(found_lungs, lungs) > 0.97
    # The reader takes all tissue for lesion, so this also shows that lesions stay within lungs.
    assert dice(found_lesions, lesions) > 0.75
    assert not (found_lesions & ~found_lungs).any()
    assert unet.training
    assert max(map(len, unet.seen)) < len(slices)


@pytest.mark.parametrize(("crop", "least", "most"), [(True, 0.45, 0.7), (False, 0.05, 0.15)])
def test_the_net_sees_a_crop_of_the_lungs(scan, crop, least, most):
    unet = GreyReader()
    segment(unet, Canvas(64), scan[0], crop=crop)
    assert least < ((unet.seen[-1] - 0.4).abs() < 0.15).float().mean() < most


def test_gas_apart_from_the_lungs_is_dropped(scan):
    slices, lungs, _ = scan
    slices[4:, 0][lungs[4:]] = 0.9
    slices[5, 0, 60:68, 52:60] = 0.3
    found, _ = segment(GreyReader(), Canvas(96), slices)
    assert found.flatten(1).any(1).tolist() == [True] * 4 + [False] * 2


def test_air_is_not_lung_even_if_the_net_says_so(scan, dice):
    slices, lungs, _ = scan
    found, _ = segment(GreyReader(), Canvas(96), slices.clamp(min=0.3))
    assert dice(found, lungs) > 0.95


@pytest.mark.parametrize(
    ("grey", "run", "kept"), [(0.5, 1, True), (0.405, 1, False), (0.405, 3, True)]
)
def test_a_doubtful_lesion_needs_a_neighbour(scan, grey, run, kept):
    slices = scan[0]
    slices[2 : 2 + run, 0, 56:70, 92:106] = grey
    _, lesions = segment(GreyReader(), Canvas(96), slices)
    assert lesions[2, 63, 99] == kept


def test_a_blank_gives_empty_masks():
    lungs, lesions = segment(GreyReader(), Canvas(32), torch.zeros(1, 1, 20, 30))
    assert lungs.shape == (1, 20, 30)
    assert not (lungs | lesions).any()


def test_box_covers_every_slice_or_everything():
    lungs = torch.zeros(2, 10, 20, dtype=torch.bool)
    assert lung_box(lungs) == (slice(0, 10), slice(0, 20))
    lungs[0, 2, 5] = lungs[1, 6, 14] = True
    assert lung_box(lungs, margin=0) == (slice(2, 7), slice(5, 15))
    assert lung_box(lungs, margin=0.6) == (slice(0, 10), slice(0, 20))
