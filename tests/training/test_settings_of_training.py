"""Losses, optimisers, warm-up and partly trained backbones."""

import kornia
import pytest
import torch
from pytorch_lightning import Callback, Trainer

import covnet
from covnet import CovnetError
from covnet.data.sets import Phantoms
from covnet.imaging import Canvas
from covnet.models import BranchSpec, FusionNetwork, NetworkSpec
from covnet.training import Classifier, Loss, Optimization
from tests.runs import TINY, assert_same_weights, weights_of

LOGITS = torch.randn(9, 3, generator=torch.Generator().manual_seed(0)) * 3
LABELS = torch.arange(9) % 3


@pytest.mark.parametrize("gamma", [0, 0.5, 2])
def test_focal_loss_equals_kornias(gamma):
    expected = kornia.losses.focal_loss(LOGITS, LABELS, None, gamma).sum(1)
    found = Loss("focal", gamma=gamma).build(3)(LOGITS, LABELS)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def test_a_sure_answer_has_a_finite_focal_gradient():
    logits = torch.tensor([[200.0, 0.0]], requires_grad=True)
    Loss("focal", gamma=0.5).build(2)(logits, torch.tensor([0])).backward()
    assert logits.grad.isfinite().all()


def test_label_smoothing_equals_torchs():
    expected = torch.nn.CrossEntropyLoss(label_smoothing=0.1, reduction="none")(LOGITS, LABELS)
    torch.testing.assert_close(Loss(label_smoothing=0.1).build(3)(LOGITS, LABELS), expected)


def test_a_loss_of_torch_is_registered_as_it_is_and_a_mean_is_refused():
    covnet.register("loss", "margin")(torch.nn.MultiMarginLoss)
    assert Loss("margin", options={"p": 2}).build(3)(LOGITS, LABELS).shape == (9,)
    with pytest.raises(CovnetError, match="for each slice"):
        Loss("margin", options={"reduction": "mean"}).build(3)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model.balance": {"flu": 2}}, "any of: non-covid, covid"),
        ({"model.loss.name": "focall"}, "Did you mean focal"),
        ({"model.optimizer.name": "radm"}, "Did you mean radam"),
        ({"model.optimizer.options": {"beta": 1}}, "adam cannot be made"),
        ({"model.backbone.options": {"checkpoint_path": "a"}}, "sets timm's checkpoint_path"),
        ({"model.backbone.options": {"drop_pth_rate": 0.1}}, "drop_pth_rate"),
        ({"model.backbone.trained_stages": 9}, "trained_stages is 1 to 4"),
        ({"model.backbone": None, "model.head.kind": "knn", "model.loss.gamma": 1}, "no effect"),
        ({"model.backbone": None, "model.head.kind": "knn", "model.fusion": "gated"}, "kind=fc"),
    ],
)
def test_a_bad_setting_is_refused_before_anything_is_written(settings, message, tmp_path):
    with pytest.raises(CovnetError, match=message):
        covnet.train(TINY, settings, {"run_dir": str(tmp_path / "run")})
    assert not (tmp_path / "run/config.yaml").exists()


def test_sgd_is_not_nesterovs():
    optimizer = Optimization("sgd").optimizer([{"params": [torch.zeros(1)]}], fused=True)
    assert (optimizer.defaults["momentum"], optimizer.defaults["nesterov"]) == (0.9, False)


def test_the_rate_rises_step_by_step_and_then_follows_the_schedule(tmp_path):
    rates = []

    class Watch(Callback):
        def on_before_optimizer_step(self, trainer, module, optimizer):
            rates.append(optimizer.param_groups[0]["lr"])

    data = Phantoms(people=15, depth=3, canvas=Canvas(32), batch_size=4)
    own = Optimization("radam", lr=1e-2, warmup=1, schedule="step", every=2, factor=0.5)
    model = Classifier(data.classes, None, {"hu": BranchSpec()}, optimizer=own, intake=data.intake)
    options = {"logger": False, "enable_checkpointing": False, "limit_train_batches": 4}
    Trainer(max_epochs=3, callbacks=[Watch()], **options).fit(model, data)
    assert rates == pytest.approx([0.0025, 0.005, 0.0075] + [0.01] * 5 + [0.005] * 4)


def test_all_of_them_together_resume_bit_for_bit(tmp_path):
    settings = {
        "model.fusion": "gated",
        "model.loss": {"name": "focal", "label_smoothing": 0.1},
        "model.optimizer": {"name": "radam", "warmup": 1.5},
        "model.backbone": {"trained_stages": 2, "options": {"drop_path_rate": 0.5}},
    }
    whole = covnet.train(TINY, settings, {"run_dir": str(tmp_path / "whole")})
    part = covnet.train(TINY, settings, {"run_dir": str(tmp_path / "b"), "trainer.max_epochs": 1})
    assert_same_weights(
        whole / "last.ckpt", covnet.resume(part, ["--trainer.max_epochs=2"]) / "last.ckpt"
    )
    backbone = covnet.load(whole).network.branches["backbone"].extractor
    assert max(getattr(layer, "drop_prob", 0) for layer in backbone.modules()) == 0.5
    text = (whole / "paper/methods.txt").read_text()
    assert all(word in text for word in ("gated", "focal", "RAdam", "warm-up", "last 2 stage"))


@pytest.mark.parametrize(
    ("name", "pooling", "first"),
    [
        ("test_resnet", "auto", "layer3.0.conv1.weight"),
        ("test_resnet", "stages", "layer3.0.conv1.weight"),
        ("vgg11", "auto", "features_11.weight"),
        ("test_vit", "auto", "blocks.4.norm1.weight"),
        ("test_vit", "stages", "blocks.4.norm1.weight"),
        ("legacy_xception", "avg", "body.block3.rep.1.conv1.weight"),
        ("test_convnext", "avg", "stages_2.downsample.0.weight"),
    ],
)
def test_only_the_last_two_stages_change(name, pooling, first):
    spec = BranchSpec(name, pretrained=False, pooling=pooling, trained_stages=2)
    network = FusionNetwork(NetworkSpec(["a", "b"], {"net": spec}, Canvas(64))).train()
    extractor = network.branches["net"].extractor
    before = {key: value.clone() for key, value in extractor.state_dict().items()}
    network(torch.rand(4, 1, 64, 64)).square().sum().backward()
    torch.optim.SGD(network.parameters(), 1).step()
    changed = (key for key, value in extractor.state_dict().items() if (value != before[key]).any())
    assert next(changed).rpartition("model.")[2].split(".")[:2] == first.split(".")[:2]


@pytest.mark.parametrize("recipe", ["learned_window.yaml", "texture.yaml"])
def test_the_whole_network_compiles_without_a_graph_break(recipe, tmp_path, monkeypatch):
    graphs, compile = [], torch.compile

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    def strictly(function, **options):
        return compile(function, fullgraph=True, backend=backend, dynamic=options["dynamic"])

    monkeypatch.setattr(torch, "compile", strictly)
    torch.compiler.reset()
    model = {"backbone": TINY["model"]["backbone"], "head.kind": "fc", "augmentation": {}}
    # Adam would turn the rounding error of a zero gradient into a whole step.
    model["optimizer.name"] = "sgd"
    settings = {key: TINY[key] for key in ("data", "trainer")} | {"trainer.limit_test_batches": 0}
    eager, compiled = (
        covnet.train(
            recipe,
            settings,
            {"model": model},
            {"model.compile": on, "run_dir": str(tmp_path / str(on))},
        )
        for on in (False, True)
    )
    assert len(graphs) == 1
    weights = (weights_of(run / "last.ckpt") for run in (eager, compiled))
    torch.testing.assert_close(*weights, atol=1e-5, rtol=1e-5)
