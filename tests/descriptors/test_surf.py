import math

import pytest
import torch
from torch.testing import assert_close

from covnet.descriptors import SURF, surf
from tests.descriptors.images import textures
from tests.descriptors.repeatability import quarter_turn

# Box filters peak where SURF's nominal scale is about this share of a Gaussian blob's sigma.
SCALE_PER_SIGMA = 0.73


def blob(x, y, sigma, size=(190, 224)):
    down, across = torch.arange(size[0])[:, None] - y, torch.arange(size[1]) - x
    return torch.exp(-(down**2 + across**2) / (2 * sigma**2))[None, None]


@pytest.mark.parametrize("sigma", [2.5, 3, 4, 5, 6, 8, 10, 12, 16])
@pytest.mark.parametrize("dark", [False, True])
def test_finds_a_planted_blob_at_its_scale(sigma, dark):
    image = blob(120.6, 90.3, sigma)
    x, y, scale, _ = SURF(points=1)(1 - image if dark else image)[0].tolist()
    assert (x, y) == pytest.approx((120.6, 90.3), abs=0.1)
    assert scale == pytest.approx(SCALE_PER_SIGMA * sigma, rel=0.1)


def test_orders_by_strength_and_pads_with_zeros():
    image = 0.6 * blob(50, 60, 3) + blob(160, 50, 6) + 0.8 * blob(110, 130, 3)
    found = surf(image, points=5, threshold=1e-3).view(5, 4)
    expected = torch.tensor([[160.0, 50], [110, 130], [50, 60]])
    assert_close(found[:3, :2], expected, atol=0.1, rtol=0)
    assert not found[3:].any()


def test_a_blob_between_pixels_is_found_once():
    image = torch.zeros(1, 1, 64, 64)
    image[..., 28:36, 28:36] = 1
    found = surf(image, octaves=1, threshold=1e-2).view(-1, 4)
    assert found[found[:, 2] > 0, :2].tolist() == [[31.5, 31.5]]


@pytest.mark.parametrize("degrees", [0, 40, 90, 170, -120])
def test_orientation_points_up_the_slope(degrees):
    angle = math.radians(degrees)
    ramp = torch.arange(224) * math.cos(angle) + torch.arange(190)[:, None] * math.sin(angle)
    found = surf(0.05 * blob(110, 90, 3) + 0.03 * ramp, points=1)[0, 3]
    assert math.cos(found - angle) > math.cos(math.radians(5))


def test_points_repeat_after_a_quarter_turn():
    assert quarter_turn(textures(3, 150, 176, blur=3)).min() >= 0.7


def test_a_flat_image_has_no_points():
    assert not surf(torch.full((1, 1, 64, 64), 0.7)).any()
