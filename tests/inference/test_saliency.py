import pandas as pd
import pytest
import torch
from PIL import Image
from torch import nn

import covnet
from covnet.data.phantom import draw_patient
from covnet.evaluation.saliency import draw
from covnet.imaging import Canvas
from covnet.inference.predictor import FoldMean
from covnet.inference.saliency import explain
from covnet.inference.saliency.shares import shapley_values
from covnet.models import BranchSpec, FusionNetwork, HeadSpec, NetworkSpec
from tests.runs import TINY, phantom_hu, write_images
from tests.scans import write_dicom

IMAGE = torch.from_numpy(draw_patient(1, diseased=True, slices=1, size=96).slices / 255).float()


def network_of(**branches):
    torch.manual_seed(0)
    return FusionNetwork(NetworkSpec(["a", "b"], branches, Canvas(96), HeadSpec(hidden=[]))).eval()


def test_grad_cam_depends_on_the_weights():
    network = network_of(net=BranchSpec("test_resnet", pretrained=False, pooling="stages"))
    before = explain([network], IMAGE[None], "b").maps["net"]
    for layer in network.modules():
        if isinstance(layer, nn.Conv2d):
            layer.reset_parameters()
    assert (explain([network], IMAGE[None], "b").maps["net"] - before).abs().mean() > 0.1


def with_lesions(generator, count):
    """Noise in which every other image has a bright spot. All have a black one too."""
    images = 0.6 + 0.05 * torch.randn(count, 1, 96, 96, generator=generator)
    centres = torch.randint(40, 80, (count, 2), generator=generator)
    images[..., 6:26, 6:26] = 0
    for image, (y, x) in zip(images[1::2], centres[1::2], strict=True):
        image[:, y - 4 : y + 4, x - 4 : x + 4] += 0.25
    return images.clamp(0, 1), torch.arange(count) % 2, centres


def test_a_trained_cnns_map_peaks_at_the_lesion_and_an_untrained_ones_does_not():
    generator = torch.Generator().manual_seed(0)
    network = network_of(
        net=BranchSpec(
            "test_resnet", pretrained=False, pooling="stages", stages=[2], scaling="none"
        )
    )
    images, _, centres = (values[1::2] for values in with_lesions(generator, 40))

    def hits():
        maps = torch.stack([explain([network], image[None], "b").maps["net"] for image in images])
        peaks = torch.stack(torch.unravel_index(maps.flatten(1).argmax(1), (96, 96)), 1)
        return ((peaks - centres).abs().amax(1) <= 12).float().mean()

    before, optimizer = hits(), torch.optim.Adam(network.parameters(), 3e-3)
    for _ in range(60):
        slices, labels, _ = with_lesions(generator, 8)
        optimizer.zero_grad()
        nn.functional.cross_entropy(network.train()(slices), labels).backward()
        optimizer.step()
    assert (before < 0.5, hits() >= 0.9) == (True, True)


def test_the_map_equals_grad_cam_by_hand():
    network = network_of(net=BranchSpec("test_resnet", pretrained=False, frozen=True, size=224))
    kept = []
    layer = network.branches["net"].extractor.model.layer4
    hook = layer.register_forward_hook(lambda *call: kept.append(call[2]))
    (logits,) = network(IMAGE[None].requires_grad_())
    hook.remove()
    (gradient,) = torch.autograd.grad(logits[1] - logits[0], kept)
    cam = (gradient.mean((2, 3), keepdim=True) * kept[0]).sum(1, keepdim=True).relu().detach()
    cam = nn.functional.interpolate(cam - cam.min(), (96, 96), mode="bilinear")[0, 0]
    found = explain([network], IMAGE[None], "b").maps["net"]
    torch.testing.assert_close(found, cam / cam.max(), atol=2e-3, rtol=0)


@pytest.mark.parametrize(
    "settings",
    [
        {"name": "test_resnet", "frozen": True, "pooling": "stages", "region": "lung_box"},
        {"name": "test_vit", "frozen": True},
        {"name": "test_vit2", "pooling": "stages", "stages": [1, 3], "lung_pooling": True},
        {"name": "test_convnext"},
        {"name": "test_mambaout"},
        {"name": "shufflenet", "region": "lungs"},
        {"name": "small_cnn"},
        *({"name": name} for name in ("hu", "hog", "lbp", "daisy", "sfta", "surf", "nhr")),
    ],
    ids=lambda settings: settings["name"],
)
def test_every_kind_of_branch_has_a_map_and_keeps_no_gradient(settings):
    network = network_of(one=BranchSpec(pretrained=False, **settings))
    with torch.inference_mode():
        maps = [explain([network], IMAGE[None].clone(), name).maps["one"] for name in "ab"]
    heat = max(maps, key=torch.std)
    assert heat.shape == (96, 96)
    assert (heat.min() >= 0, heat.max(), heat.std() > 0.01) == (True, 1, True)
    assert all(parameter.grad is None for parameter in network.parameters())


def test_a_linear_head_gives_each_branch_its_own_term():
    network = network_of(hu=BranchSpec(), lbp=BranchSpec())
    weight = network.head[0].weight
    terms = (network.fuse(IMAGE[None])[0] * (weight[1] - weight[0])).split([7, 59])
    found = explain([network], IMAGE[None], "b")
    assert list(found.log_odds.values()) == pytest.approx([t.sum().item() for t in terms], abs=1e-4)
    assert sum(map(abs, found.shares.values())) == pytest.approx(1)


@pytest.mark.parametrize("count", [3, 7])
def test_shapley_values_split_an_interaction_and_add_up(count):
    blocks = [torch.full((1, 1), 2.0)] * count
    values = shapley_values(blocks, lambda x: x[0] * x[1] + x[2])
    assert values[:3] == pytest.approx([2, 2, 2], abs=0 if count == 3 else 0.4)
    assert values.sum() == pytest.approx(6)


@pytest.mark.parametrize(("kind", "maps"), [("svm", 1), ("bagging", 0)])
def test_fitted_heads_are_explained_as_far_as_they_have_a_gradient(kind, maps, tmp_path):
    head = {"model": {"backbone": None, "head": {"kind": kind}}, "run_dir": str(tmp_path)}
    model = covnet.load(covnet.train(TINY, head))
    found = FoldMean([model, model]).explain(IMAGE)
    assert (len(found.maps), abs(found.shares["hu"])) == (maps, 1)
    assert draw(found).width == 224 * (1 + maps)


def test_predict_writes_maps_and_shares(trained, tmp_path):
    write_images(tmp_path / "in", 0, ["a.png"])
    write_dicom(tmp_path / "in/series", phantom_hu(0, slices=12))
    found = covnet.predict(trained, tmp_path / "in", saliency=tmp_path / "maps")
    shares = pd.read_csv(tmp_path / "maps/shares.csv")
    assert shares.groupby("path").size().tolist() == [1, 4]
    assert shares.groupby("path")["explained"].first().tolist() == found.scans["predicted"].tolist()
    assert shares[["share_backbone", "share_hu"]].abs().sum(axis=1).tolist() == pytest.approx(
        [1] * 5, abs=1e-3
    )
    assert {Image.open(tmp_path / "maps" / name).width for name in shares["image"]} == {3 * 224}
    with pytest.raises(covnet.CovnetError, match="not empty"):
        covnet.predict(trained, tmp_path / "in", saliency=tmp_path / "maps")
