"""`predict` gives no plain answer where it should not."""

import json
import shutil

import numpy as np
import pytest
import skimage
import torch
from PIL import Image

import covnet
from covnet.cli import main
from covnet.data.phantom import draw_patient
from covnet.evaluation.summary import track_record
from tests.runs import QUICKEST, ROOT, TINY, metrics_of

CHEST = draw_patient(7, diseased=True, slices=1, size=128).slices[0]


def answer(model, pixels, folder):
    Image.fromarray(np.clip(pixels, 0, 255).astype(np.uint8)).save(folder / "input.png")
    return covnet.predict(model, folder / "input.png")


@pytest.fixture(scope="module")
def folds(tmp_path_factory):
    data = {"data": TINY["data"] | {"folds": 3, "canvas": {"size": 128}}}
    folder = tmp_path_factory.mktemp("folds") / "run"
    return covnet.crossval(QUICKEST, data, {"model.head.kind": "logistic", "run_dir": str(folder)})


@pytest.mark.parametrize("stored", [False, True])
@pytest.mark.parametrize("pixels", [skimage.data.camera(), skimage.data.coins(), CHEST * 0])
def test_what_is_no_chest_gets_a_reason_in_every_format(pixels, stored, trained, tmp_path):
    model = ROOT / "tests/fixtures/format-1/run" if stored else trained
    found = answer(model, pixels, tmp_path)
    assert found.scans.empty
    assert "chest CT" in found.failures[0]


def test_a_scan_unlike_the_training_data_is_cautioned(folds, tmp_path):
    assert answer(folds / "fold-0", CHEST, tmp_path).scans["caution"].item() == ""
    noisy = CHEST + np.random.default_rng(0).normal(0, 30, CHEST.shape)
    assert "noise" in answer(folds / "fold-0", noisy, tmp_path).scans["caution"].item()


@pytest.mark.parametrize(("shifts", "caution"), [((9, 9, 9), ""), ((9, 9, -9), "folds disagree")])
def test_folds_that_disagree_are_cautioned(shifts, caution, folds, tmp_path):
    run = shutil.copytree(folds, tmp_path / "run")
    for path, shift in zip(sorted(run.glob("fold-*/best.ckpt")), shifts, strict=True):
        model = covnet.load(path)
        model.network.head.inverse_temperature.fill_(1)
        model.network.head.intercepts[1] += 10 * shift
        covnet.save(model, path)
    assert answer(run, CHEST, tmp_path).scans["caution"].item().removeprefix("the ") == caution


def test_nothing_that_is_stored_grows_with_the_patients(tmp_path):
    def sizes(people):
        settings = {"data": TINY["data"] | {"people": people}, "model.head.kind": "logistic"}
        run = covnet.train(QUICKEST, settings, {"run_dir": str(tmp_path / str(people))})
        stored = torch.load(run / "best.ckpt", weights_only=True)
        tensors = {name: value.shape for name, value in stored["state_dict"].items()}
        return tensors, [np.shape(value) for value in stored["covnet"]["familiar"].values()]

    assert sizes(12) == sizes(24)


def test_the_models_own_results_stand_beside_its_answers(trained, tmp_path, capsys):
    Image.fromarray(CHEST).save(tmp_path / "a.png")
    assert main(["predict", str(trained), str(tmp_path / "a.png"), f"--out={tmp_path}/p.csv"]) == 0
    assert f"{metrics_of(trained)['patient']['auc']['value']:.2f}" in capsys.readouterr().out


@pytest.mark.parametrize(("low", "is_said"), [(0.45, True), (0.6, False)])
def test_a_model_no_better_than_chance_is_called_so(low, is_said, trained):
    metrics = json.loads((trained / "metrics.json").read_text())
    for level in ("patient", "scan", "slice"):
        metrics[level]["auc"] = {"value": 0.7, "low": low, "high": 0.9}
    assert ("no better than chance" in track_record(metrics)) == is_said
