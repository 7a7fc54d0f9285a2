import json
import shutil
import sys

import pytest
import torch
from torch import nn

import covnet
from covnet import CovnetError, registry
from covnet.imaging import Canvas
from covnet.inference.predictor import FoldMean, Predictor
from covnet.models import BranchSpec, FusionNetwork, NetworkSpec
from covnet.storage.checkpoint import FORMAT
from tests.runs import ROOT, contents, own_data, write_class_folders

FIXTURES = ROOT / "tests" / "fixtures"


class Payload:
    def __reduce__(self):
        return __import__, ("planted",)


def edited(change):
    def write(path):
        checkpoint = torch.load(path, weights_only=True)
        change(checkpoint)
        torch.save(checkpoint, path)

    return write


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


OUTSIDE = {"class_path": "planted.Model"}
DAMAGE = {
    "truncated": (lambda path: path.write_bytes(path.read_bytes()[:5000]), "truncated"),
    "flipped": (flip_a_bit, "damaged"),
    "foreign": (lambda path: torch.save(nn.Linear(1, 1).state_dict(), path), "not a covnet"),
    "newer": (edited(lambda c: c["covnet"].update(format=FORMAT + 1)), "Upgrade covnet"),
    "pickle": (edited(lambda c: c.update(extra=Payload())), "names Python classes"),
    "hparams": (
        edited(lambda c: c.update(hyper_parameters={"x": OUTSIDE})),
        "names Python classes",
    ),
    "kind": (
        edited(lambda c: c["covnet"]["branches"]["hu"].update(name="planted.Model")),
        "no model named",
    ),
    "hub": (
        edited(lambda c: c["covnet"]["branches"]["hu"].update(name="hf-hub:a/b")),
        "not accepted",
    ),
    "tensors": (edited(lambda c: c["state_dict"].popitem()), "not describe a whole"),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_bad_checkpoints_are_refused_without_importing(kind, trained, tmp_path, monkeypatch):
    (tmp_path / "planted.py").write_text("class Model: pass")
    monkeypatch.syspath_prepend(tmp_path)
    run = shutil.copytree(trained, tmp_path / "run")
    damage, message = DAMAGE[kind]
    damage(run / "last.ckpt")
    before = contents(run)
    with pytest.raises(CovnetError, match=message):
        covnet.load(run / "last.ckpt")
    with pytest.raises(CovnetError, match=message):
        covnet.resume(run, {"trainer.max_epochs": 3})
    assert "planted" not in sys.modules
    assert contents(run) == before


class Corners(nn.Module):
    def __init__(self, side):
        super().__init__()
        self.gain = nn.Parameter(torch.rand(side * side))
        self.side = side

    def forward(self, slices):
        return slices[..., : self.side, : self.side].flatten(1) * self.gain


def test_a_model_built_in_python_saves_like_any_other(tmp_path, monkeypatch):
    covnet.register("extractor", "corners")(Corners)
    spec = NetworkSpec(["a", "b"], {"corners": BranchSpec(options={"side": 3})}, Canvas(16, "pad"))
    network, slices = FusionNetwork(spec).eval(), torch.rand(2, 1, 20, 30)
    covnet.save(network, tmp_path / "own.ckpt")
    assert torch.equal(covnet.load(tmp_path / "own.ckpt")(slices), network(slices))
    monkeypatch.setitem(registry._registered, "extractor", {})
    with pytest.raises(CovnetError, match=r"needs the extractor 'corners'.*--import"):
        covnet.load(tmp_path / "own.ckpt")


@pytest.mark.parametrize("version", range(1, FORMAT + 1))
def test_stored_runs_of_every_format_open_whole(version, tmp_path):
    folder = FIXTURES / f"format-{version}"
    expected = json.loads((folder / "logits.json").read_text())
    ramp = (torch.arange(48 * 48) * 7 % 256 / 255).view(1, 1, 48, 48)
    for name, logits in expected.items():
        found = covnet.load(folder / name)(ramp).flatten()[: len(logits)]
        torch.testing.assert_close(found, torch.tensor(logits), atol=1e-3, rtol=1e-3)

    run = shutil.copytree(folder / "run", tmp_path / "run")
    stored, data = json.loads((run / "metrics.json").read_text()), {"data.root": folder / "scans"}
    again = covnet.evaluate(run, overrides=data, out=tmp_path / "out")
    values = {name: figure["value"] for name, figure in stored["slice"].items()}
    assert {n: again["slice"][n]["value"] for n in values} == pytest.approx(values, abs=1e-12)
    assert covnet.compare(run, tmp_path / "out", level="slice")["difference"].tolist() == [0, 0]
    other = own_data(write_class_folders(tmp_path / "other", patients=2))
    assert covnet.evaluate(run, other)["counts"]["slices"] == 8
    covnet.resume(run, data | {"trainer.max_epochs": 2})
    assert len(torch.load(run / "last.ckpt", weights_only=True)["history"]) == 2


@pytest.mark.parametrize(("seeds", "passes"), [((0, 0), 0), ((0, 1), 1)])
def test_folds_share_a_pass_only_through_the_same_weights(seeds, passes):
    folds, calls = [], []
    for number, seed in enumerate(seeds):
        torch.manual_seed(seed)
        branch = BranchSpec("test_resnet", pretrained=False, frozen=True, size=32)
        folds.append(Predictor(FusionNetwork(NetworkSpec(["a", "b"], {"net": branch}))).eval())
        folds[-1].network.head[-1].bias.data[0] += number
    slices = torch.rand(2, 1, 40, 40)
    expected = sum(fold(slices).softmax(1) for fold in folds) / 2
    folds[1].network.branches["net"].extractor.register_forward_hook(lambda *_: calls.append(1))
    torch.testing.assert_close(FoldMean(folds)(slices).exp(), expected)
    assert len(calls) == passes


def test_format_1_pools_the_lungs_of_a_masked_view_as_it_did():
    folder = FIXTURES / "format-1"
    slices = covnet.read_scan(folder / "scans/covid/p10/0.png").slices
    found = covnet.load(folder / "lung_pooling.ckpt")(slices)
    torch.testing.assert_close(found, torch.tensor([[0.0704, -0.2013]]), atol=1e-4, rtol=0)
