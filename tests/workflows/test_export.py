import ast
import re
import shutil
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest
import torch
from PIL import Image
from scipy import ndimage
from scipy.special import softmax
from torch import nn

import covnet
from covnet import CovnetError
from covnet.cli import main
from covnet.data.phantom import draw_patient
from covnet.imaging import Canvas
from covnet.inference import onnx_graph
from covnet.models import BranchSpec, FusionNetwork, NetworkSpec
from tests.cohorts import MARKER, write_cohort
from tests.runs import QUICKEST, ROOT, TINY, contents, own_data, write_images

PLANTED = "Winterbottom"
ALONE = """
import sys
class Without:
    def find_spec(self, name, *_):
        assert name.partition(".")[0] not in ("torch", "covnet"), name
sys.meta_path.insert(0, Without())
"""
SMALL = {"name": "test_resnet", "pretrained": False, "frozen": True}


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """A cross-validation with a name in every path and cell, and its export."""
    folder = tmp_path_factory.mktemp(PLANTED)
    rows = []
    for number in range(16):
        name = f"{PLANTED}_{number}"
        write_images(folder / "scans" / name, number, [f"{name}.png"], diseased=number % 2 == 1)
        label, site = ("normal", "covid <b>*")[number % 2], f"{PLANTED} {'AB'[number // 8]}"
        rows.append({"path": name, "patient": name, "label": label, "hospital": site, "by": site})
    pd.DataFrame(rows).to_excel(folder / "scans" / f"{PLANTED}.xlsx", index=False)
    model = {"backbone": SMALL, "branches": {"hu": {}, "lbp": {}, "hog": {"size": 56}}}
    data = own_data(folder / "scans", labels=f"{PLANTED}.xlsx", group="hospital")
    settings = {
        "model": model | {"head": {"kind": "logistic"}},
        "data": {"canvas": {"size": 48, "fit": "pad"}, "positive": "covid <b>*"},
        "trainer": TINY["trainer"],
        "report": {"subgroups": ["by"], "errors": 0},
    }
    run = covnet.crossval(data, settings, overrides={"run_dir": folder / "run"})
    assert main(["export", str(run), "--out", str(folder / "model")]) == 0
    return folder


def run_the_cards_code(model, image):
    shutil.copy(image, model / "slice.png")
    (code,) = re.findall(r"```python\n(.*?)```", (model / "README.md").read_text(), re.DOTALL)
    printed = subprocess.check_output([sys.executable, "-c", ALONE + code], cwd=model, text=True)
    (model / "slice.png").unlink()
    return ast.literal_eval(printed)


def test_onnxruntime_alone_gives_the_probabilities_of_predict(study, tmp_path):
    pixels = draw_patient(77, diseased=True, slices=1, size=96).slices[0, 8:86]
    Image.fromarray(pixels).save(image := tmp_path / "new.png")
    (expected,) = covnet.predict(study / "run", image, precision="32-true").slices.to_dict(
        "records"
    )
    found = run_the_cards_code(study / "model", image)
    assert list(found) == ["normal", "covid <b>*"]
    assert 0.01 < expected["p_normal"] < 0.99
    assert found == pytest.approx({name: expected[f"p_{name}"] for name in found}, abs=1e-3)


def test_no_file_holds_a_name_or_a_path(study):
    files = contents(study / "model")
    assert sorted(path.name for path in files) == ["README.md", "model.ckpt", "model.onnx"]
    assert PLANTED.encode() in b"".join(contents(study / "run").values())
    for text in (PLANTED, str(ROOT), sys.prefix, "site-packages"):
        assert not any(text.lower().encode() in data.lower() for data in files.values()), text


def test_the_card_has_the_results_and_keeps_text_as_text(study):
    card = (study / "model/README.md").read_text()
    auc = pd.read_json(study / "run/metrics.json", typ="series")["patient"]["auc"]
    assert f"| by patient | {auc['value']:.3f} ({auc['low']:.3f}–{auc['high']:.3f}) |" in card
    assert r"| covid \<b\>\* | 8 | 8 | 8 |" in card
    assert "group 2 left out" in card
    assert "<b>" not in card


def test_the_checkpoint_serves_predict_and_evaluate_without_its_run(study, tmp_path):
    lone = shutil.copy(study / "model/model.ckpt", tmp_path / "lone.ckpt")
    expected = covnet.predict(study / "run", study / "scans" / f"{PLANTED}_3")
    for model in (lone, study / "model"):
        found = covnet.predict(model, study / "scans" / f"{PLANTED}_3")
        pd.testing.assert_frame_equal(found.scans, expected.scans)
    assert "README.md" in found.track_record
    data = own_data(study / "scans", labels=f"{PLANTED}.xlsx")
    assert covnet.evaluate(lone, data)["counts"]["patients"] == 16


def backbones_in(path):
    tensors = torch.load(path, weights_only=True)["state_dict"]
    return len({t.data_ptr() for key, t in tensors.items() if key.endswith("model.conv1.0.weight")})


def test_a_frozen_backbone_is_stored_once(study, tmp_path):
    assert sum(map(backbones_in, (study / "run").rglob("*.ckpt"))) == 1
    assert backbones_in(study / "model/model.ckpt") == 1
    moved = shutil.copytree(study / "run", tmp_path / "moved")
    slices = torch.rand(2, 1, 48, 48)
    assert torch.equal(
        covnet.load(moved / "fold-1/best.ckpt")(slices), covnet.load(study / "run/fold-1")(slices)
    )
    with pytest.raises(CovnetError, match="Copy the whole folder"):
        covnet.load(shutil.copy(moved / "fold-0/best.ckpt", tmp_path))


def test_a_single_run_keeps_it_in_a_complete_best_checkpoint(tmp_path):
    settings = {"model.backbone": SMALL, "model.augmentation": None, "trainer.max_epochs": 1}
    run = covnet.train(TINY, overrides=settings | {"run_dir": tmp_path / "run"})
    covnet.resume(run, {"trainer.max_epochs": 2})
    assert (backbones_in(run / "best.ckpt"), backbones_in(run / "last.ckpt")) == (1, 0)
    lone, last = (
        covnet.load(shutil.copy(run / "best.ckpt", tmp_path)),
        covnet.load(run / "last.ckpt"),
    )
    extractors = (model.network.branches["backbone"].extractor for model in (lone, last))
    torch.testing.assert_close(*(each.state_dict() for each in extractors), rtol=0, atol=0)

    other = torch.load(run / "best.ckpt", weights_only=True)
    other["state_dict"]["model.network.branch_backbone.extractor.mean"] += 1
    torch.save(other, run / "best.ckpt")
    with pytest.raises(CovnetError, match="frozen weights"):
        covnet.load(run / "last.ckpt")
    covnet.save(last, run / "last.ckpt")  # weights that best.ckpt lacks are never dropped
    assert backbones_in(run / "last.ckpt") == 1


def test_the_flagships_kind_of_model_has_its_segmenter_in_the_graph(tmp_path):
    seen = {"region": "lung_box", "mask": "unet", "pooling": "lesions", "stages": [1, 2]}
    branches = {"backbone": BranchSpec(**SMALL, **seen), "lesion_map": BranchSpec()}
    torch.manual_seed(0)
    network = FusionNetwork(NetworkSpec(["a", "b", "c"], branches, Canvas(64))).eval()
    covnet.save(network, tmp_path / "own.ckpt")
    out = covnet.export(tmp_path / "own.ckpt", tmp_path / "model")
    slices = (
        torch.from_numpy(draw_patient(5, diseased=True, slices=5, size=64).slices)[:, None] / 255
    )
    (found,) = onnxruntime.InferenceSession(out / "model.onnx").run(
        None, {"slices": slices.numpy()}
    )
    np.testing.assert_allclose(found, network(slices).softmax(1).detach(), atol=1e-3)
    assert "non-commercial" in (out / "README.md").read_text()


@pytest.mark.parametrize("name", ["knn", "svm"])
def test_a_head_with_training_features_is_refused(name, tmp_path):
    with pytest.raises(CovnetError, match=r"patient data.*logistic"):
        covnet.export(
            ROOT / f"tests/fixtures/format-1/{name}.ckpt", tmp_path / "out", skip_onnx=True
        )
    assert not (tmp_path / "out").exists()


class Brightest(nn.Module):
    def forward(self, slices):
        return torch.from_numpy(ndimage.median_filter(slices.numpy(), 3).max((2, 3)))


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        (BranchSpec(name="hu", region="lungs"), "threshold mask"),
        (BranchSpec(name="hu", region="lungs", mask="given"), "come with each scan"),
        (BranchSpec(columns=["age"]), "columns of a table"),
        (BranchSpec(name="brightest"), "ONNX or onnxruntime lacks"),
    ],
)
def test_the_branch_that_prevents_a_graph_is_named(spec, cause, tmp_path):
    covnet.register("extractor", "brightest")(Brightest)
    network = FusionNetwork(NetworkSpec(["a", "b"], {"mine": spec}, Canvas(32)))
    covnet.save(network, tmp_path / "own.ckpt")
    with pytest.raises(CovnetError, match=f"(?s)--skip_onnx.*branch 'mine'.*{cause}"):
        covnet.export(tmp_path / "own.ckpt", tmp_path / "out")
    out = covnet.export(tmp_path / "own.ckpt", tmp_path / "out", skip_onnx=True)
    assert sorted(path.name for path in out.iterdir()) == ["README.md", "model.ckpt"]
    assert "onnx" not in (out / "README.md").read_text().lower()


def test_a_refusal_gives_all_its_reasons_at_once(tmp_path):
    branches = {
        "a": BranchSpec(name="hu", region="lungs"),
        "b": BranchSpec(columns=["age"]),
        "c": BranchSpec(name="brightest"),
        "d": BranchSpec(name="hu"),
    }
    covnet.register("extractor", "brightest")(Brightest)
    spec = NetworkSpec(["a", "b"], branches, Canvas(32))
    covnet.save(FusionNetwork(spec), tmp_path / "own.ckpt")
    with pytest.raises(CovnetError) as refusal:
        covnet.export(tmp_path / "own.ckpt", tmp_path / "out")
    assert re.findall(r"branch '(\w)'", str(refusal.value)) == ["a", "b", "c"]


def test_the_graph_gives_risks_and_has_no_float64_matmul(tmp_path):
    rows = [{"patient": f"MRN{n}", "label": "covid" if n % 4 == 0 else "normal"} for n in range(40)]
    root = write_cohort(tmp_path / "in", rows)
    settings = {"model.head.kind": "logistic", "data.canvas.size": 64, "run_dir": tmp_path / "run"}
    run = covnet.train(QUICKEST, own_data(root), overrides=settings)
    assert covnet.load(run).decision.slices.factors is not None
    graph = covnet.export(run, tmp_path / "out") / "model.onnx"
    slices = covnet.read_scan(root / "0.png").slices.numpy()
    (found,) = onnxruntime.InferenceSession(graph).run(None, {"slices": slices})
    expected = covnet.predict(run, root / "0.png", precision="32-true").slices["p_covid"]
    np.testing.assert_allclose(found[:, 1], expected, atol=1e-3)
    inferred = onnx.shape_inference.infer_shapes(onnx.load(graph)).graph
    types = {value.name: value.type.tensor_type.elem_type for value in inferred.value_info}
    products = [node for node in inferred.node if node.op_type in ("MatMul", "Einsum")]
    doubles = {n.op_type for n in products if types[n.output[0]] == onnx.TensorProto.DOUBLE}
    assert doubles == {"Einsum"}


def test_the_head_that_prevents_a_graph_is_named(tmp_path):
    with pytest.raises(CovnetError, match="The bagging head cannot"):
        covnet.export(ROOT / "tests/fixtures/format-1/bagging.ckpt", tmp_path)


def test_without_the_extra_the_message_says_what_to_install(trained, tmp_path, monkeypatch):
    monkeypatch.setattr(onnx_graph, "find_spec", lambda name: None)
    with pytest.raises(CovnetError, match=r"\.\[onnx\]"):
        covnet.export(trained, tmp_path)


def test_export_overwrites_nothing(study):
    with pytest.raises(CovnetError, match="not empty"):
        covnet.export(study / "run", study / "model")


def test_an_attention_head_adds_the_weights_of_a_scans_slices(tmp_path):
    model = {"branches": {"sfta": {}}, "head": {"kind": "attention"}}
    run = covnet.train(TINY | {"model": model}, overrides={"run_dir": tmp_path / "run"})
    write_images(tmp_path / "scan", 9, ["0.png", "1.png", "2.png"], size=48)
    expected = covnet.predict(run, tmp_path / "scan", folder_scans=True, precision="32-true").slices
    slices = torch.cat([covnet.read_scan(path).slices for path in expected["path"]]).numpy()
    session = onnxruntime.InferenceSession(covnet.export(run, tmp_path / "out") / "model.onnx")
    found, scores = session.run(["probabilities", "attention"], {"slices": slices})
    np.testing.assert_allclose(found[:, 1], expected["p_covid"], atol=1e-3)
    np.testing.assert_allclose(torch.tensor(scores).softmax(0), expected["attention"], atol=1e-3)


def test_the_cards_steps_give_the_answers_for_whole_scans_of_three_classes(tmp_path):
    grade = np.repeat([0] * 16 + [1] * 8 + [2] * 6, 2)
    marker = (grade + np.random.default_rng(0).normal(size=60)).round(2)
    rows = {"patient": [f"MRN{70000 + n // 2}" for n in range(60)], "visit": "june"}
    root = write_cohort(
        tmp_path / "scans", rows | {"label": np.array([*"abc"])[grade], "marker": marker}
    )
    settings = {"model.head.kind": "attention", "run_dir": tmp_path / "run"}
    run = covnet.train(MARKER, own_data(root, folds=3), overrides=settings)
    card = (covnet.export(run, tmp_path / "out", skip_onnx=True) / "README.md").read_text()
    steps = re.search(
        r"(?s)factors (.*?), raise.*1 / (.*?), and.*logarithms.*softmax.*"
        r"power (.*?), multiply it by (.*?), and.*highest value in step 2",
        card,
    )
    factors, slope, power, scan_factors = (np.array(s.split(", "), float) for s in steps.groups())
    result, columns = (
        covnet.predict(run, root / "labels.csv", folder_scans=True),
        ["p_a", "p_b", "p_c"],
    )
    for _, scan in result.scans.iterrows():
        slices = result.slices[result.slices["scan"] == scan["scan"]]
        first = (slices[columns].to_numpy() / factors) ** (1 / slope)
        second = softmax(
            slices["attention"].to_numpy() @ np.log(first / first.sum(1, keepdims=True))
        )
        third = second**power * scan_factors
        np.testing.assert_allclose(third / third.sum(), scan[columns].astype(float), atol=1e-4)
        assert scan["predicted"] == "abc"[second.argmax()]
