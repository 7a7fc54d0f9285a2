import pytest
import torch
from kornia.geometry import rotate
from numpy.testing import assert_allclose
from torch.nn.functional import pad
from torch.testing import assert_close

from covnet.descriptors import HuMoments, hu_moments
from tests.descriptors import references
from tests.descriptors.images import each, noise, textures


def test_raw_values_equal_opencv(images):
    assert_allclose(hu_moments(images), each(references.hu, images), rtol=1e-6)


def test_the_module_takes_a_signed_log_unless_told_not_to(images):
    assert_allclose(HuMoments()(images), each(references.log_hu, images), atol=1e-5)
    assert torch.equal(HuMoments(log=False)(images), hu_moments(images))


def test_a_speck_far_from_the_middle_survives_cancellation():
    x = pad(noise(2, 1, 6, 5), (500, 7, 3, 503))
    assert_allclose(HuMoments()(x), each(references.log_hu, x), atol=1e-4)


@pytest.fixture(params=range(3))
def shape(request):
    """A lopsided patch with room around it."""
    return pad(textures(1, 40, 60, seed=request.param, blur=6).tril(10), (20, 20, 30, 30))


def test_unchanged_by_shifts_and_quarter_turns(shape):
    for moved in (shape.roll((17, -11), (2, 3)), shape.rot90(1, (2, 3)), shape.rot90(2, (2, 3))):
        assert_close(HuMoments()(moved), HuMoments()(shape))


def test_nearly_unchanged_by_any_turn_and_by_scale(shape):
    doubled = shape.repeat_interleave(2, 2).repeat_interleave(2, 3)
    for moved in (rotate(shape, torch.tensor([33.0])), doubled):
        assert_close(HuMoments()(moved), HuMoments()(shape), atol=0.02, rtol=0)


def test_a_flip_negates_the_seventh_alone(shape):
    signs = torch.tensor([1, 1, 1, 1, 1, 1, -1])
    assert_close(HuMoments()(shape.flip(3)), HuMoments()(shape) * signs)


def test_black_gives_zeros():
    assert not HuMoments()(torch.zeros(1, 1, 9, 9)).any()


@pytest.mark.parametrize("brightness", [1, 0.01])
@pytest.mark.parametrize("mirror", [lambda x: x.mT, lambda x: x.flip(2), lambda x: x.flip(3)])
def test_a_sparse_symmetric_image_has_no_seventh(mirror, brightness):
    spots = pad(noise(16, 1, 6, 5), (3, 192, 20, 174)) + pad(noise(16, 1, 2, 2), (60, 138, 90, 108))
    x = ((spots + mirror(spots)) * brightness / 2).requires_grad_()
    assert not HuMoments()(x)[:, 6].any()
    # Brightening one side breaks the symmetry, so the gradient is not zero.
    assert torch.autograd.grad(hu_moments(x)[:, 6].sum(), x)[0].flatten(1).any(1).all()
