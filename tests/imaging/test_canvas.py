import numpy as np
import pytest
import torch
from PIL import Image

from covnet.errors import CovnetError
from covnet.imaging import Canvas, resize


@pytest.fixture
def slices():
    return torch.rand(2, 1, 30, 60, generator=torch.Generator().manual_seed(0))


def test_stretching_matches_pillow_to_half_a_grey_level(slices):
    expected = Image.fromarray(slices[0, 0].numpy()).resize((16, 16), Image.Resampling.BILINEAR)
    np.testing.assert_allclose(Canvas(16)(slices)[0, 0], np.array(expected), atol=0.501 / 255)


@pytest.mark.parametrize("fit", ["stretch", "pad"])
def test_survives_bytes_and_a_second_pass(slices, fit):
    canvas = Canvas(16, fit)
    once = canvas(slices)
    assert torch.equal((once * 255).round().byte() / 255, once)
    assert torch.equal(canvas(once), once)
    assert torch.equal(canvas(slices.requires_grad_()), once)


def test_padding_centres_the_slice_on_black():
    expected = torch.zeros(16, 16)
    expected[:, 4:12] = 1
    assert torch.equal(Canvas(16, "pad")(torch.ones(1, 1, 60, 30))[0, 0], expected)


def test_gradients_pass_through_the_rounding(slices):
    slices.requires_grad_()
    outputs = Canvas(16)(slices), resize(slices, (16, 16))
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), slices)[0] for y in outputs))


@pytest.mark.parametrize("fit", ["stretch", "pad"])
@pytest.mark.parametrize("shape", [(31, 60), (60, 31)])
def test_restoring_puts_a_region_back(fit, shape):
    region = torch.zeros(1, 1, *shape)
    region[..., 3:14, 10:29] = 1
    canvas = Canvas(96, fit)
    assert torch.equal(canvas.restore(canvas(region), shape) > 0.5, region.bool())


@pytest.mark.parametrize("settings", [{"size": 0}, {"fit": "crop"}])
def test_bad_settings_are_named(settings):
    with pytest.raises(CovnetError, match=next(iter(settings))):
        Canvas(**settings)


@pytest.mark.parametrize(
    "bad", [torch.ones(8, 8), torch.ones(1, 3, 8, 8), torch.ones(1, 1, 8, 8).byte()]
)
def test_bad_slices_are_refused(bad):
    with pytest.raises(CovnetError, match=r"\(N, 1, H, W\)"):
        Canvas()(bad)
