import math

import pytest
import torch
from numpy.testing import assert_allclose

from covnet.descriptors import HOG, hog
from tests.descriptors import references
from tests.descriptors.images import each, masked, noise, textures


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"pixels_per_cell": [4, 4]},
        {"orientations": 8, "pixels_per_cell": (5, 7), "cells_per_block": (3, 2)},
        {"orientations": 6, "cells_per_block": (1, 1)},
        {"orientations": 12},
        {"orientations": 2},
        {"orientations": 1},
    ],
    ids=str,
)
def test_equals_scikit_image(images, options):
    assert_allclose(HOG(**options)(images), each(references.hog, images, **options), atol=1e-6)


def test_slopes_within_float32_rounding_of_an_edge_fall_as_in_scikit_image():
    across = 0.05 + 0.1 * noise(200)
    x = torch.zeros(200, 1, 3, 3)
    x[:, 0, 1, 2], x[:, 0, 2, 1] = across, (across.double() * math.tan(math.radians(40))).float()
    options = {"pixels_per_cell": (3, 3), "cells_per_block": (1, 1)}
    expected = each(references.hog, x, **options)
    assert 0.2 < (expected[:, 2] > 0).mean() < 0.8
    assert_allclose(hog(x, **options), expected, atol=1e-6)


def test_the_smooth_form_is_close_to_the_exact_one():
    x = textures()
    assert torch.cosine_similarity(hog(x, smooth=True), hog(x)).min() > 0.97


def test_nearly_flat_blocks_do_not_blow_the_gradient_up():
    x = (masked(textures(1, 112, 112)) + 1e-7 * noise(1, 1, 112, 112)).requires_grad_()
    values = hog(x)
    values.backward(noise(*values.shape))
    assert x.grad.abs().max() < 10
