import numpy as np
import pytest
import timm
import torch

import covnet
from covnet import CovnetError
from covnet.data.phantom import draw_patient
from covnet.imaging import Canvas
from covnet.models import BranchSpec, FusionNetwork, HeadSpec, NetworkSpec
from covnet.models.branch import Branch
from covnet.models.pooling import pool_stages
from tests.runs import TINY

PHANTOM = draw_patient(5, diseased=True, slices=4, size=96)
SLICES = torch.from_numpy(PHANTOM.slices[:, None] / 255).float()


def test_pooling_inside_the_lungs_equals_indexing_by_them():
    rng = np.random.default_rng(0)
    maps, lungs = rng.normal(size=(3, 5, 8, 8)).astype("f4"), rng.random((3, 1, 8, 8)) < 0.3
    lungs[2] = False
    inside = [maps[0][:, lungs[0, 0]], maps[1][:, lungs[1, 0]], maps[2].reshape(5, -1)]
    expected = [
        np.r_[whole.mean((1, 2)), whole.max((1, 2)), own.mean(1), own.max(1)]
        for whole, own in zip(maps, inside, strict=True)
    ]
    found = pool_stages([torch.from_numpy(maps)], torch.from_numpy(lungs))
    np.testing.assert_allclose(found, expected, atol=1e-6)


def test_a_lung_smaller_than_a_cell_takes_that_cell():
    lungs = torch.zeros(1, 1, 64, 64, dtype=torch.bool)
    lungs[..., 2, 2] = True
    assert pool_stages([torch.arange(4.0).view(1, 1, 2, 2)], lungs).tolist() == [[1.5, 3, 0, 0]]


@pytest.mark.parametrize(("name", "stages"), [("test_resnet", [2, 4]), ("test_vit", [1, 3])])
def test_the_stages_are_timms(name, stages):
    size = {"img_size": 96} if "vit" in name else {}
    torch.manual_seed(0)
    reference = timm.create_model(name, **size).eval()
    torch.manual_seed(0)
    spec = BranchSpec(name, pretrained=False, frozen=True, pooling="stages", stages=stages)
    branch = Branch("net", spec, 96)
    colours = (SLICES - branch.extractor.mean) / branch.extractor.std
    maps = reference.forward_intermediates(colours, stages, intermediates_only=True)
    expected = torch.cat([pooled for m in maps for pooled in (m.mean((2, 3)), m.amax((2, 3)))], 1)
    torch.testing.assert_close(branch(SLICES), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"name": "test_resnet", "pooling": "stages", "stages": [9]}, "cannot run"),
        ({"name": "test_vit", "pooling": "stages", "stages": [99]}, "cannot run"),
        ({"name": "hog", "pooling": "stages", "lung_pooling": True}, "is a descriptor"),
        ({"name": "test_resnet", "lung_pooling": True}, "pooling: stages"),
        ({"name": "hog", "weight": 0}, "above 0"),
    ],
)
def test_settings_that_cannot_work(settings, message):
    with pytest.raises(CovnetError, match=message):
        FusionNetwork(NetworkSpec(["a", "b"], {"one": BranchSpec(pretrained=False, **settings)}))


def test_a_weight_is_its_blocks_total_variance():
    branches = {"hu": BranchSpec(), "hog": BranchSpec(weight=0.2, scaling="block")}
    network = FusionNetwork(NetworkSpec(["a", "b"], branches, Canvas(96), HeadSpec("svm")))
    features = network.extract(SLICES, list(branches))
    for key, branch in network.branches.items():
        branch.scaler.fit([features[key]])
    variances = [
        block.var(0, correction=0).sum().item() for block in network.blocks(features).values()
    ]
    assert variances == pytest.approx([1, 0.2], rel=1e-3)


def test_the_control_cannot_see_the_lesions(tmp_path):
    model = covnet.load(covnet.train(TINY, {"model.blank_lungs": True, "run_dir": str(tmp_path)}))
    lesions = torch.from_numpy(PHANTOM.lesions[:, None])
    for branch in model.network.branches.values():
        view, _ = branch.view(SLICES, model.network.masks(SLICES))
        assert (view[lesions].max(), view.max() > 0.5) == (0, True)


@pytest.mark.parametrize("name", ["vgg11", "vgg11_bn"])
def test_vgg_has_the_features_and_gradients_of_timms_own_order_of_layers(name):
    # In float32, rounding can make a max pool choose another pixel, which then gets the gradient.
    branch = Branch("net", BranchSpec(name, pretrained=False), 64).double().eval()
    reference = timm.create_model(name, features_only=True, out_indices=[-2]).double().eval()
    reference.load_state_dict(branch.extractor.model.state_dict())
    slices = torch.rand(2, 1, 64, 64, dtype=torch.float64, requires_grad=True)
    (maps,) = reference((slices - branch.extractor.mean) / branch.extractor.std)
    pair = branch(slices), torch.nn.functional.avg_pool2d(maps, 2).flatten(1).float()
    torch.testing.assert_close(*pair)
    torch.testing.assert_close(*(torch.autograd.grad(one.sum(), slices) for one in pair))
