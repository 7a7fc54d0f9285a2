import pytest
import torch

from covnet.imaging import resize
from covnet.segmentation.inference.framing import crop, lung_frames, paste

WHOLE = torch.tensor([[0.0, 0.0, 1.0, 1.0]])


@pytest.mark.parametrize("side", [16, 100])
def test_the_whole_frame_is_torchs_antialiased_resize(side):
    slices = torch.rand(1, 2, 50, 70)
    close = crop(slices, WHOLE, side)
    torch.testing.assert_close(close, resize(slices, (side, side)), atol=1e-4, rtol=0)
    back = paste(close, WHOLE, (50, 70))
    torch.testing.assert_close(back, resize(close, (50, 70)), atol=1e-4, rtol=0)


def test_each_slice_is_cut_out_and_put_back_in_its_own_frame():
    slices = torch.rand(2, 1, 32, 64)
    frames = torch.tensor([[-0.75, 0.5, 0.25, 0.5], [0.25, -0.5, 0.25, 0.5]])
    expected = torch.zeros_like(slices)
    expected[0, :, 16:, :16] = slices[0, :, 16:, :16]
    expected[1, :, :16, 32:48] = slices[1, :, :16, 32:48]
    with torch.autocast("cpu", torch.bfloat16):
        close = crop(slices, frames, 16)
        torch.testing.assert_close(close[0], slices[0, :, 16:, :16])
        torch.testing.assert_close(paste(close, frames, (32, 64)), expected)


def test_a_frame_holds_the_lungs_and_ignores_a_speck(ellipse):
    lungs = (ellipse(0.4, 0.3, 0.25, 0.12) | ellipse(0.4, 0.6, 0.25, 0.12))[None].float()
    specked = lungs.clone()
    specked[0, -1, -1] = 1
    frames = lung_frames(specked)
    assert frames[0].tolist() == pytest.approx([-0.1, -0.2, 0.59, 0.55], abs=0.02)
    inside = paste(torch.ones(1, 1, 8, 8), frames, (160, 160))[:, 0]
    torch.testing.assert_close(inside * lungs, lungs)


def test_a_small_lung_keeps_its_surroundings_within_the_slice():
    lungs = torch.zeros(1, 64, 64)
    lungs[0, :4, -4:] = 1
    assert lung_frames(lungs)[0].tolist() == pytest.approx([0.55, -0.55, 0.45, 0.45])
