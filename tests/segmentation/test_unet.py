import math
from dataclasses import replace

import pytest
import timm
import torch

from covnet.errors import CovnetError
from covnet.segmentation import UNet, UNetSpec, segmentation_loss

SPECS = [
    UNetSpec(depth=3, width=4),
    UNetSpec("test_resnet", pretrained=False, depth=4, width=4),
    UNetSpec("test_convnext", pretrained=False, depth=4, width=4),
]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("spec", SPECS, ids=lambda spec: str(spec.encoder))
def test_every_parameter_gets_a_deterministic_gradient(spec, device):
    unet = UNet(spec).to(device)
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True)
    try:
        logits = unet(torch.rand(2, 1, 37, 50, device=device))
        segmentation_loss(logits, torch.rand_like(logits) > 0.5).mean().backward()
    finally:
        torch.use_deterministic_algorithms(before)
    assert logits.shape == (2, 2, 37, 50)
    # DDP fails on a parameter that takes no part in the loss.
    assert [name for name, p in unet.named_parameters() if p.grad is None] == []


def test_a_pretrained_net_is_restored_without_its_weights_file(tmp_path):
    source = timm.create_model("test_resnet")
    file = tmp_path / "weights.pth"
    torch.save(source.state_dict(), file)
    spec = UNetSpec("test_resnet", weights=str(file), depth=3, width=4)
    unet = UNet(spec).eval()
    assert torch.equal(unet.encoder.layer1[0].conv1.weight, source.layer1[0].conv1.weight)
    unet.mean.fill_(0.1)
    file.unlink()

    restored = UNet(replace(spec, pretrained=False)).eval()
    restored.load_state_dict(unet.state_dict())
    slices = torch.rand(1, 1, 32, 32)
    assert torch.equal(restored(slices), unet(slices))


def test_learns_a_phantom(phantom, dice):
    slices, masks = phantom.slices[2:4], torch.stack([phantom.lungs, phantom.lesions], 1)[2:4]
    slices, masks = slices[..., ::4, ::4], masks[..., ::4, ::4]
    unet = UNet(UNetSpec(depth=2, width=8, dropout=0))
    optimizer = torch.optim.Adam(unet.parameters(), lr=0.02)
    for _ in range(50):
        optimizer.zero_grad()
        segmentation_loss(unet(slices), masks).mean().backward()
        optimizer.step()
    marked = unet(slices) > 0
    assert dice(marked[:, 0], masks[:, 0]) > 0.95
    assert dice(marked[:, 1], masks[:, 1]) > 0.8


@pytest.mark.parametrize(
    "settings",
    [
        {"depth": 0},
        {"dropout": 1.0},
        {"encoder": "test_resnet", "depth": 6},
        {"encoder": "test_vit"},
    ],
)
def test_bad_settings(settings):
    with pytest.raises(CovnetError, match="U-Net"):
        UNet(UNetSpec(pretrained=False, **settings))


def test_loss_per_sample():
    masks = torch.zeros(3, 2, 8, 8)
    masks[:2, :, :4] = 1
    logits = 60 * masks - 30
    logits[1] = 0  # Undecided on a half-full mask: entropy log 2, and Dice one half.
    expected = [0, math.log(2) + 0.5, 0]
    assert segmentation_loss(logits, masks).tolist() == pytest.approx(expected, abs=1e-3)
