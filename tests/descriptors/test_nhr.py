import pytest
import torch
from numpy.testing import assert_allclose

from covnet.descriptors import NHr, nhr
from tests.descriptors import references
from tests.descriptors.images import each, noise


@pytest.mark.parametrize("size", [128, 25])
def test_equals_numpy(images, size):
    assert_allclose(NHr(size)(images), each(references.nhr, images, size=size), rtol=1e-6)


def test_a_wave_scores_by_its_overlap_and_noise_scores_higher():
    wave = 0.5 + 0.5 * torch.sin(torch.arange(128) * (2 * torch.pi / 16)).expand(1, 1, 128, -1)
    assert_allclose(nhr(wave), 16 / 112, rtol=1e-5)
    assert nhr(noise(1, 1, 128, 128)).min() > 1


def test_constant_rows_give_zero_and_a_lone_speck_the_bound():
    x = noise(1, 1, 128, 1).repeat(1, 1, 1, 128)
    x[0, 0, 5, 0] = 2
    assert nhr(x)[0].tolist() == [99 * (row == 5) for row in range(128)]
