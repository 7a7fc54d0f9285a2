import math

import pytest
import torch
from numpy.testing import assert_allclose
from torch.testing import assert_close

from covnet.descriptors import SFTA, sfta
from tests.descriptors import references
from tests.descriptors.images import each, textures


@pytest.mark.parametrize("thresholds", [1, 4, 5, 8])
def test_equals_numpy(images, thresholds):
    expected = each(references.sfta, images, thresholds=thresholds)
    assert_allclose(SFTA(thresholds)(images), expected, rtol=1e-6)


@pytest.mark.parametrize("levels", [1, 2, 3])
def test_equals_numpy_with_fewer_levels_than_classes(levels):
    x = 0.2 + (textures() * (levels - 1)).round() * 0.2
    assert_allclose(sfta(x), each(references.sfta, x), rtol=1e-6, atol=1e-12)


def test_finds_the_dimension_of_a_sierpinski_triangle():
    index = torch.arange(256)
    triangle = ((index[:, None] & index) == 0).float()[None, None]
    dimension, grey, share = sfta(triangle, thresholds=1)[0].tolist()
    assert dimension == pytest.approx(math.log2(3), abs=1e-3)
    assert (grey, share) == pytest.approx((1, 0.75**8))


def test_the_smooth_form_keeps_greys_and_sizes_close():
    x = textures()
    smooth, exact = sfta(x, smooth=True).view(2, 7, 3), sfta(x).view(2, 7, 3)
    assert_close(smooth[..., 1:], exact[..., 1:], atol=0.01, rtol=0)
    assert_close(smooth[..., 0], exact[..., 0], atol=0.05, rtol=0)
