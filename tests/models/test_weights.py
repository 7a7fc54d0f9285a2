"""Weights are all loaded, or refused."""

import pytest
import timm
import torch

import covnet
from covnet import CovnetError
from covnet.models import BranchSpec, FusionNetwork, NetworkSpec
from tests.runs import TINY, TINY_UNET


def extractor(**settings):
    spec = NetworkSpec(["a", "b"], {"net": BranchSpec(size=80, **settings)})
    return FusionNetwork(spec).branches["net"].extractor


def assert_same(first, second):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("pooling", ["auto", "avg", "logits"])
@pytest.mark.parametrize("name", ["test_resnet", "test_vit", "test_convnext"])
@pytest.mark.parametrize(
    "change",
    [
        lambda state: {f"backbone.{key}": value for key, value in state.items()},
        lambda state: {key: state[key] for at, key in enumerate(state) if at != 6},
    ],
    ids=["prefixed", "one missing"],
)
def test_keys_that_do_not_match_are_refused(change, name, pooling, tmp_path):
    size = {"img_size": 80} if "vit" in name else {}
    torch.save(change(timm.create_model(name, **size).state_dict()), tmp_path / "w.pth")
    with pytest.raises(CovnetError, match="Could not load"):
        extractor(name=name, pooling=pooling, weights=str(tmp_path / "w.pth"))


@pytest.mark.parametrize("pretrained", [True, False])
def test_a_file_without_the_classifier_is_loaded_whole(pretrained, tmp_path):
    source = timm.create_model("test_resnet", num_classes=0)
    torch.save(source.state_dict(), tmp_path / "w.pth")
    found = extractor(name="test_resnet", weights=str(tmp_path / "w.pth"), pretrained=pretrained)
    assert_same(found.model, source)


def test_the_small_cnn_takes_weights(tmp_path):
    source = extractor(name="small_cnn")
    torch.save(source.state_dict(), tmp_path / "w.pth")
    assert_same(extractor(name="small_cnn", weights=str(tmp_path / "w.pth")), source)
    with pytest.raises(CovnetError, match="Could not load"):
        extractor(name="norm_vgg16", weights=str(tmp_path / "w.pth"))


@pytest.mark.parametrize("file", ["", "best.ckpt"])
def test_a_run_is_a_source_of_weights(file, trained, tmp_path):
    warm = {"model.backbone": {"weights": str(trained / file), "frozen": True}}
    run = covnet.train(TINY, warm, overrides={"run_dir": tmp_path / "run"})
    assert_same(*(covnet.load(r).network.branches["backbone"].extractor for r in (run, trained)))
    pooled = extractor(name="test_resnet", pooling="avg", weights=str(trained / file))
    source = covnet.load(run).network.branches["backbone"].extractor
    assert torch.equal(pooled.model.layer4[0].conv1.weight, source.model.layer4[0].conv1.weight)
    with pytest.raises(CovnetError, match="it holds test_resnet, hu"):
        extractor(name="small_cnn", weights=str(trained / file))
    with pytest.raises(CovnetError, match=r"trained on 3 patient.* that this run would test"):
        covnet.train(TINY, warm, overrides={"run_dir": tmp_path / "other", "data.fold": 1})


def test_a_unet_starts_from_a_run(trained_unet, tmp_path):
    settings = {"model.unet.weights": trained_unet, "model.optimizer.lr": 0, "test": False}
    run = covnet.train(
        TINY_UNET, overrides=settings | {"run_dir": tmp_path, "trainer.max_epochs": 1}
    )
    assert torch.equal(*(covnet.load(r).unet.head[0].weight for r in (run, trained_unet)))
