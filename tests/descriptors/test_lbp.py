import pytest
import torch
from numpy.testing import assert_allclose
from torch.nn.functional import pad
from torch.testing import assert_close

from covnet.descriptors import LBP, lbp
from tests.descriptors import references
from tests.descriptors.images import each, noise, textures


def test_equals_scikit_image_ties_included(images):
    assert_allclose(lbp(images), each(references.lbp, images), atol=1e-3)


@pytest.mark.parametrize(("points", "radius"), [(8, 1), (4, 1), (5, 1.5), (16, 2), (24, 3), (2, 1)])
def test_equals_scikit_image_on_16_bit_greys(points, radius):
    x = (noise(2, 1, 20, 27) * 65535).round() / 65535
    expected = each(references.lbp, x, points=points, radius=radius, white=65535)
    assert_allclose(LBP(points, radius)(x), expected, atol=1e-7)


@pytest.mark.parametrize("seed", range(3))
def test_unchanged_by_a_brightness_shift(seed):
    # Outside is black whatever the shift, so a bright frame keeps the edge's patterns fixed.
    x = pad((textures(seed=seed) * 100).round() / 255, (1, 1, 1, 1), value=0.5)
    assert torch.equal(lbp(x + 0.4 * noise(2, 1, 1, 1, seed=seed)), lbp(x))


def test_the_smooth_form_meets_the_exact_one_where_contrast_is_high():
    x = 1e4 * noise(2, 1, 24, 24, dtype=torch.float64)
    assert_close(lbp(x, smooth=True), lbp(x), atol=2e-3, rtol=0)
