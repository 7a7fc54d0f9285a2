"""Texture inside the lungs, as a branch."""

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image
from scipy import ndimage

import covnet
from covnet.data.phantom import draw_patient
from covnet.imaging import Canvas
from covnet.models import BranchSpec, FusionNetwork, NetworkSpec
from tests.runs import TINY, metrics_of, own_data

SMALL = {"data.canvas.size": 96, "report": TINY["report"], "trainer.precision": "32-true"}


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """Only the grain inside the lungs tells the class. The air has a grain of its own."""
    root, rng = tmp_path_factory.mktemp("study"), np.random.default_rng(0)
    for n in range(30):
        phantom = draw_patient([7, n], diseased=False, slices=1, size=96)
        inside, outside = (
            ndimage.gaussian_filter(rng.normal(size=(96, 96)), 1.2 * coarse)
            for coarse in (n % 2, rng.integers(2))
        )
        grain = np.where(phantom.lungs[0], inside / inside.std(), outside / outside.std())
        (folder := root / ("normal", "covid")[n % 2] / f"Doe{n}").mkdir(parents=True)
        image = (phantom.slices[0] + 7 * grain).clip(0, 255).astype(np.uint8)
        Image.fromarray(image).save(folder / "ct.png")
    return root


def test_the_recipe_finds_a_grain_and_its_export_agrees(study, tmp_path):
    run = covnet.crossval(
        "texture.yaml", own_data(study, folds=3), SMALL, {"run_dir": str(tmp_path / "r")}
    )
    assert metrics_of(run)["patient"]["auc"]["value"] > 0.95
    slices = torch.cat(
        [covnet.read_scan(file).slices for file in sorted(study.rglob("*.png"))[::6]]
    )
    session = onnxruntime.InferenceSession(covnet.export(run, tmp_path / "model") / "model.onnx")
    (found,) = session.run(None, {"slices": slices.numpy()})
    np.testing.assert_allclose(found, covnet.load(run)(slices).softmax(1), atol=2e-3)

    names = covnet.features(run, study / "covid/Doe1").slices.columns
    assert {"texture_224_lbp0", "texture_56_distance3_level0_level7"} <= set(names)
    model = covnet.load(run)
    heat, lungs = model.explain(slices[0]).maps["texture"], model.network.masks(slices[:1])
    assert heat[torch.max_pool2d(lungs["unet/lungs"], 5, 1, 2)[0, 0] == 0].max() < 0.02


def test_it_trains_end_to_end_behind_a_window(tmp_path):
    own = {"branches": {"hu": None, "texture": {"options": {"size": 32}}}, "window": {}}
    run = covnet.train(TINY, {"model": own | {"backbone": None}, "run_dir": str(tmp_path)})
    assert covnet.load(run).network.window.center != 0.5


def test_descriptors_with_a_mask_are_exported(tmp_path):
    options = {"glcm": {}, "first_order": {}, "lbp": {"takes_mask": True, "invariant": True}}
    specs = {name: BranchSpec(name, options[name], region="lungs", mask="unet") for name in options}
    network = FusionNetwork(NetworkSpec(["a", "b"], specs, Canvas(64))).eval()
    slices = (
        torch.from_numpy(draw_patient(5, diseased=True, slices=9, size=64).slices)[:, None] / 255
    )
    for name, features in network.extract(slices, list(specs)).items():
        network.branches[name].scaler.fit([features])
    covnet.save(network, tmp_path / "own.ckpt")
    out = covnet.export(tmp_path / "own.ckpt", tmp_path / "model")
    (found,) = onnxruntime.InferenceSession(out / "model.onnx").run(
        None, {"slices": slices.numpy()}
    )
    np.testing.assert_allclose(found, network(slices).softmax(1).detach(), atol=3e-4)
