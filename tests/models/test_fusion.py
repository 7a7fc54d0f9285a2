import pytest
import torch
import torchvision
from sklearn.preprocessing import StandardScaler

from covnet import CovnetError
from covnet.data.augmentation import Augmentation
from covnet.data.phantom import draw_patient
from covnet.imaging import Canvas
from covnet.models import BranchSpec, FusionNetwork, HeadSpec, NetworkSpec, WindowSpec
from covnet.models.branch import Branch
from covnet.models.scaling import Scaler


def network(size=64, window=None, **branches):
    return FusionNetwork(
        NetworkSpec(["a", "b"], branches, Canvas(size), HeadSpec(hidden=[]), window)
    )


@pytest.mark.parametrize(
    ("name", "pooling", "size", "features"),
    [
        ("vgg16", "auto", 224, 25088),
        ("resnet50", "auto", 224, 2048),
        ("small_cnn", "auto", 224, 64 * 11 * 11),
        ("norm_vgg16", "auto", 180, 512),
        ("test_resnet", "flatten", 64, 96 * 2 * 2),
        ("test_vit", "auto", 64, 64),
        ("resnet18", "logits", 64, 1000),
        ("googlenet", "auto", 64, 1024),
        ("shufflenet", "logits", 64, 1000),
        ("hog", "auto", 224, 8100),
    ],
)
def test_feature_counts(name, pooling, size, features):
    with torch.device("cpu" if name == "hog" else "meta"):
        assert (
            Branch(name, BranchSpec(pretrained=False, pooling=pooling), size).features == features
        )


def test_scaling_equals_scikit_learns():
    features = (
        torch.randn(50, 4, generator=torch.manual_seed(0)) * torch.tensor([1e-4, 1, 1e4, 0]) + 1e-3
    )
    expected = torch.tensor(StandardScaler().fit_transform(features), dtype=torch.float32)
    fitted, running = (Scaler(4, shared=False, running=flag) for flag in (False, True))
    fitted.fit(features.split(7))
    for scaled in (fitted(features), running(features), running.eval()(features)):
        torch.testing.assert_close(scaled, expected, atol=1e-4, rtol=0)


def test_a_frozen_backbone_does_not_change_in_training():
    model = network(test_resnet=BranchSpec(pretrained=False, frozen=True)).train()
    before = {key: value.clone() for key, value in model.state_dict().items()}
    model(torch.rand(4, 1, 64, 64)).sum().backward()
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert {
        name.partition(".")[0] for name, p in model.named_parameters() if p.grad is not None
    } == {"head"}


@pytest.mark.filterwarnings("ignore:The default weight initialization")
@pytest.mark.parametrize("name", ["googlenet", "shufflenet_v2_x1_0"])
def test_torchvisions_weights_give_torchvisions_logits(name, tmp_path):
    options = {"transform_input": True, "init_weights": False} if name == "googlenet" else {}
    reference = torchvision.models.get_model(name, **options).eval()
    torch.save(reference.state_dict(), tmp_path / "w.pth")
    spec = BranchSpec(weights=str(tmp_path / "w.pth"), frozen=True, pooling="logits")
    slices = torch.rand(2, 1, 64, 64)
    normalise = torchvision.transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    expected = reference(normalise(slices.repeat(1, 3, 1, 1)))
    torch.testing.assert_close(Branch(name.partition("_")[0], spec, 64)(slices), expected)


def test_the_lung_box_does_not_depend_on_where_the_patient_lies():
    model = network(224, hog=BranchSpec(region="lung_box"), whole=BranchSpec("hog"))
    chest = torch.from_numpy(draw_patient(0, diseased=False, size=176).slices[4:5, None]) / 255
    air = float(chest[..., 0, 0])
    left, right = (
        model.extract(
            torch.nn.functional.pad(chest, (x, 48 - x, 24, 24), value=air), ["hog", "whole"]
        )
        for x in (12, 36)
    )
    assert (left["hog"] - right["hog"]).norm() < (left["whole"] - right["whole"]).norm() / 5


@pytest.mark.parametrize("mask", ["threshold", "fuzzy"])
def test_a_lung_branch_ignores_what_lies_outside_the_lungs(mask):
    model = network(128, hu=BranchSpec(region="lungs", mask=mask), whole=BranchSpec("hu"))
    slices = torch.from_numpy(draw_patient(0, diseased=True).slices[3:5, None]) / 255
    marked = slices.clone()
    marked[..., :2, :6] = 0
    plain, changed = (model.extract(x, ["hu", "whole"]) for x in (slices, marked))
    assert torch.equal(plain["hu"], changed["hu"])
    assert not torch.equal(plain["whole"], changed["whole"])


@pytest.mark.parametrize(
    ("branch", "message"),
    [
        (BranchSpec("resnt50"), "Did you mean resnet50"),
        (BranchSpec("hog", size=8), "cannot run at 8²"),
        (BranchSpec("hog", options={"bins": 3}), "bins"),
        (BranchSpec("test_resnet", weights="gone.pth"), "does not exist"),
    ],
)
def test_bad_branches_name_the_remedy(branch, message):
    with pytest.raises(CovnetError, match=message):
        network(only=branch)


def test_each_slice_gets_its_own_augmentation():
    torch.manual_seed(0)
    changed, _ = Augmentation(rotation=(30, 70), perspective=0.2, shear=5, auto=1).build()(
        torch.rand(1, 1, 32, 32).repeat(6, 1, 1, 1), torch.empty(6, 0, 32, 32)
    )
    assert len(changed.flatten(1).unique(dim=0)) == 6


def banded(count, band, size=32):
    """Random blocks, and a faint bar within the band that lies or stands by the label."""
    labels = torch.arange(count) % 2
    coarse = torch.rand(count, 1, size // 4, size // 4) * 0.8
    coarse += 0.2 * (coarse > band - 0.1)  # distractors take every grey but those near the band
    slices = coarse.repeat_interleave(4, 2).repeat_interleave(4, 3)
    stripes = (torch.arange(16) // 2 % 2 - 0.5) * 0.04 + band
    slices[..., 8:24, 8:24] = torch.where(labels.view(-1, 1, 1, 1) == 1, stripes, stripes[:, None])
    return (slices + 0.02 * torch.randn_like(slices)).clamp(0, 1), labels


@pytest.mark.parametrize("band", [0.25, 0.75])
def test_descriptors_alone_lead_the_window_to_the_band_that_holds_the_label(band):
    torch.manual_seed(0)
    hog = BranchSpec(options={"pixels_per_cell": (32, 32), "cells_per_block": (1, 1)})
    model = network(32, WindowSpec(), hog=hog)
    optimizer = torch.optim.Adam(model.parameters(), 0.03)
    for _ in range(200):
        slices, labels = banded(64, band)
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(slices), labels).backward()
        optimizer.step()
    slices, labels = banded(200, band)
    assert model.window.center.item() == pytest.approx(band, abs=0.06)
    assert model.window.width < 0.25
    assert (model.eval()(slices).argmax(1) == labels).float().mean() > 0.9
