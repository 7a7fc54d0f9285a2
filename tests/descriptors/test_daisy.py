import pytest
from numpy.testing import assert_allclose

from covnet.descriptors import DAISY, daisy
from tests.descriptors import references
from tests.descriptors.images import each, textures


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"step": 9, "radius": 7, "rings": 2, "histograms": 6, "orientations": 5},
        {"step": 50, "radius": 30, "normalization": "l2"},
        {"step": 70, "radius": 3, "rings": 1, "normalization": "off"},
        {"step": 16, "normalization": "daisy"},
    ],
    ids=str,
)
def test_equals_scikit_image(images, options):
    assert_allclose(daisy(images, **options), each(references.daisy, images, **options), atol=1e-6)


@pytest.mark.parametrize("size", [(64, 64), (120, 230)])
def test_a_grid_of_two_gives_a_point_over_each_lung(size):
    x = textures(1, *size)
    values = DAISY(grid=[1, 2])(x)
    assert values.shape == (1, 400)
    assert_allclose(values, each(references.daisy_pair, x), atol=1e-7)


def test_grid_points_move_inwards_to_fit_their_rings():
    x = textures(1, 40, 40)
    assert_allclose(daisy(x, grid=2), each(references.daisy, x, step=9), atol=1e-7)
