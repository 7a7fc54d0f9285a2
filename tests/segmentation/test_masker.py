from pathlib import Path

import pytest
import torch

from covnet.errors import CovnetError
from covnet.imaging import Canvas
from covnet.segmentation import Masker, UNet, UNetSpec, builtin_masker, segment

FORMAT_1 = Path(__file__).parents[1] / "fixtures/format-1/unet.ckpt"


@pytest.mark.parametrize("scout", [None, 64])
def test_masks_and_probabilities_land_on_the_scans_own_grid(grey_reader, scan, dice, scout):
    slices, lungs, lesions = scan
    masker = Masker(grey_reader, Canvas(96), scout)
    maps = masker.probabilities(slices)
    assert (maps.shape, maps.dtype) == ((6, 2, 130, 160), torch.float32)
    assert (maps[:, 1] <= maps[:, 0]).all()
    for found_lungs, found_lesions in (masker.segment(slices), (maps > 0.5).unbind(1)):
        assert dice(found_lungs, lungs) > 0.9
        assert dice(found_lesions & lungs, lesions) > 0.7
    assert grey_reader.training


def test_gas_apart_from_the_lungs_is_dropped_from_a_volume(grey_reader, scan):
    slices, lungs, _ = scan
    slices[4:, 0][lungs[4:]] = 0.9
    slices[5, 0, 60:68, 52:60] = 0.3
    masker = Masker(grey_reader, Canvas(96), 64)
    assert masker.probabilities(slices)[5, 0, 64, 56] > 0.5
    assert masker.segment(slices)[0][:, 64, 56].tolist() == [True] * 4 + [False] * 2


def test_a_single_image_gives_the_same_masks_as_its_mirror_image(phantom, dice):
    masker = builtin_masker()
    lesions = masker.segment(phantom.slices[2:3])[1]
    assert dice(masker.segment(phantom.slices[2:3].flip(-1))[1].flip(-1), lesions) > 0.95


def test_a_format_1_unet_loads_and_keeps_its_masks(phantom):
    checkpoint = torch.load(FORMAT_1, weights_only=True)
    header = checkpoint["covnet"]
    masker = Masker(UNet(UNetSpec(**header["unet"])), Canvas(**header["canvas"]))
    tensors = checkpoint["state_dict"].items()
    masker.load_state_dict({key.removeprefix("model."): tensor for key, tensor in tensors})
    expected = segment(masker.unet, masker.canvas, phantom.slices)
    torch.testing.assert_close(masker.segment(phantom.slices), expected)
    assert masker(phantom.slices).shape == (6, 2, 128, 128)


def test_a_scout_refuses_a_padded_canvas(grey_reader):
    with pytest.raises(CovnetError, match="stretch"):
        Masker(grey_reader, Canvas(96, "pad"), 64)
