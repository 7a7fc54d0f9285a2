import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from sklearn.metrics import roc_auc_score

import covnet
from covnet import CovnetError
from covnet.config.merging import read_config
from covnet.config.recipes import BUNDLED, catalogue
from covnet.config.settings import Settings
from tests.runs import (
    TINY,
    assert_same_weights,
    contents,
    metrics_of,
    own_data,
    write_class_folders,
)

# The first is an overlay. The second needs a table, which the manual's test gives it.
RECIPES = sorted(catalogue()[0].keys() - {"clinical.yaml"})
SMALLER = {
    "vgg16": {"data.canvas.size": 32},
    "vit_small_patch14_dinov2": {"data.canvas.size": 56},
    "resnext101_32x8d": {"model.backbone.name": "test_resnet"},
    "resnet101": {
        "model.backbone.name": "test_resnet",
        "model.branches.inception": {"pretrained": False, "size": 75},
        "model.branches.hog.size": 224,
        "data.canvas.size": 32,
    },
}


def test_a_run_writes_its_files(trained):
    files = {"config.yaml", "split.csv", "best.ckpt", "last.ckpt", "predictions.csv", "scans.csv"}
    assert {path.name for path in contents(trained)} == files | {
        "metrics.json",
        "roster.zip",
        "sources.json",
        "cases.html",
        "patients.csv",
        *("characteristics.csv", "flow.csv", "results.csv", "methods.txt", "learning.svg"),
        *("roc.svg", "decision.svg", "precision_recall.svg", "calibration.svg"),
        "report.html",
        "report.json",
    }
    split, table = (pd.read_csv(trained / name) for name in ("split.csv", "predictions.csv"))
    assert list(split) == ["path", "slice", "scan", "patient", "label", "part", "fingerprint"]
    assert list(table) == [*list(split)[:5], "predicted", "p_non-covid", "p_covid"]
    assert table["path"].tolist() == split["path"][split["part"] == "test"].tolist()
    metrics = metrics_of(trained)
    assert (metrics["protocol"], metrics["patients"], metrics["positive"]) == (
        "patient",
        "given",
        "covid",
    )
    auc = roc_auc_score(table["label"] == "covid", table["p_covid"])
    assert metrics["slice"]["auc"]["value"] == pytest.approx(auc)


def test_its_config_repeats_a_run_bit_for_bit(trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    again = covnet.train(trained / "config.yaml")
    assert again.parent.parent.name == "runs"
    assert_same_weights(again / "last.ckpt", trained / "last.ckpt")


def test_another_seed_changes_the_weights_and_not_the_split(trained, tmp_path):
    other = covnet.train(TINY, overrides={"run_dir": tmp_path, "seed_everything": 1})
    assert (other / "split.csv").read_text() == (trained / "split.csv").read_text()
    assert (other / "predictions.csv").read_text() != (trained / "predictions.csv").read_text()


def test_an_existing_run_is_never_overwritten(trained):
    before = contents(trained)
    for workflow in (covnet.train, covnet.crossval):
        with pytest.raises(CovnetError, match="already exists"):
            workflow(TINY, overrides={"run_dir": trained})
    assert contents(trained) == before


@pytest.mark.parametrize("recipe", RECIPES)
def test_every_recipe_trains_saves_loads_and_predicts(recipe, tmp_path):
    model = read_config(BUNDLED / recipe)["model"]
    small = {"data": TINY["data"], "trainer": {"max_epochs": 1, "limit_train_batches": 1}}
    small["report"] = {"audit": False, "errors": 1}
    part = "unet" if "unet" in model else "backbone"
    overrides = {"data.canvas.size": 80, "run_dir": tmp_path}
    overrides |= {f"model.branches.{key}.pretrained": False for key in model.get("branches", {})}
    if part in model:
        overrides |= {f"model.{part}.pretrained": False, **SMALLER.get(model[part].get("name"), {})}
    logits = covnet.load(covnet.train(recipe, small, overrides=overrides))(torch.rand(3, 1, 50, 70))
    assert logits.shape[:2] == (3, 2)
    assert logits.isfinite().all()


def test_the_test_part_has_no_say_in_the_model(tmp_path):
    data = own_data(write_class_folders(tmp_path / "scans"))
    first = covnet.train(TINY, data, overrides={"run_dir": tmp_path / "first"})
    for path in pd.read_csv(first / "predictions.csv")["path"]:
        Image.open(tmp_path / "scans" / path).rotate(90).save(tmp_path / "scans" / path)
    second = covnet.train(TINY, data, overrides={"run_dir": tmp_path / "second"})
    assert_same_weights(first / "best.ckpt", second / "best.ckpt")
    assert metrics_of(first)["decision"] == metrics_of(second)["decision"]


def test_three_classes_and_the_published_protocol(tmp_path):
    root = write_class_folders(tmp_path / "scans", ("=a", "NA", "007"))
    data = own_data(root, protocol="published")
    run = covnet.train(TINY, data, overrides={"run_dir": tmp_path / "run"})
    assert metrics_of(run)["classes"] == ["007", "=a", "NA"]
    assert metrics_of(run)["protocol"] == "published"
    assert covnet.evaluate(run)["slice"] == metrics_of(run)["slice"]


def test_a_branch_that_trains_is_scaled_as_its_final_weights_need(trained):
    network, root = covnet.load(trained).network, Settings([TINY]).data.location
    paths = pd.read_csv(trained / "split.csv").query("part == 'train'")["path"]
    branch = network.branches["backbone"]
    features = branch(torch.cat([covnet.read_scan(root / path).slices for path in paths]))
    torch.testing.assert_close(branch.scaler.mean, features.mean(0), atol=1e-4, rtol=1e-4)


def test_a_sweep_run_leaves_the_test_part_untouched(tmp_path):
    run = covnet.train(TINY, overrides={"run_dir": tmp_path, "test": False})
    tested = pd.read_csv(run / "split.csv").query("part == 'val'")["path"].tolist()
    assert pd.read_csv(run / "validation/predictions.csv")["path"].tolist() == tested
    assert {path.name for path in run.iterdir()} - {".lock"} == {
        "validation",
        "roster.zip",
        "sources.json",
        "config.yaml",
        "split.csv",
        "best.ckpt",
        "last.ckpt",
    }


def test_evaluate_repeats_the_figures(trained, tmp_path):
    before = contents(trained)
    metrics = covnet.evaluate(trained, out=tmp_path)
    assert all(metrics[level] == metrics_of(trained)[level] for level in ("slice", "scan"))
    assert (tmp_path / "predictions.csv").read_bytes() == before[trained / "predictions.csv"]
    assert contents(trained) == before
    with pytest.raises(CovnetError, match="cannot change"):
        covnet.evaluate(trained, overrides={"data.protocol": "published"})


def test_evaluate_matches_classes_by_name_and_leaves_out_what_was_trained_on(trained, tmp_path):
    root = write_class_folders(tmp_path / "scans", ("Non_COVID", "COVID"), patients=3)
    split = pd.read_csv(trained / "split.csv").query("part == 'train' and label == 'covid'")
    seen = Settings([TINY]).data.location / split["path"].iloc[0]
    shutil.copy(seen, root / "COVID/person100/seen.png")
    metrics = covnet.evaluate(trained, own_data(root), out=tmp_path / "out")
    assert (metrics["protocol"], metrics["left_out"], metrics["counts"]["slices"]) == (
        "external",
        3,
        10,
    )
    assert metrics["known_patients"] == 1
    table = pd.read_csv(tmp_path / "out/predictions.csv")
    assert ((table["label"] == "covid") == table["path"].str.startswith("COVID")).all()
    slices = torch.cat([covnet.read_scan(root / path).slices for path in table["path"]])
    live = covnet.load(trained)(slices).softmax(1)[:, 1].detach()
    np.testing.assert_allclose(table["p_covid"], live, atol=1e-4)


def test_crossval_as_one_job_and_as_an_array(tmp_path):
    short = {"data.folds": 3, "trainer.max_epochs": 1}
    whole = covnet.crossval(TINY, overrides=short | {"run_dir": tmp_path / "whole"})
    table = pd.read_csv(whole / "predictions.csv")
    assert sorted(table["path"]) == sorted(pd.read_csv(whole / "fold-0/split.csv")["path"])
    assert [fold["fold"] for fold in metrics_of(whole)["folds"]] == [0, 1, 2]
    assert covnet.evaluate(whole)["scan"] == metrics_of(whole)["scan"]

    slices = torch.rand(2, 1, 48, 48)
    each = [covnet.load(whole / f"fold-{fold}")(slices).softmax(1) for fold in range(3)]
    torch.testing.assert_close(covnet.load(whole)(slices).softmax(1), sum(each) / 3)

    array = short | {"run_dir": tmp_path / "array"}
    for fold in (2, 0):
        covnet.crossval(TINY, overrides=array | {"data.fold": fold})
    assert not (tmp_path / "array/metrics.json").exists()
    with pytest.raises(CovnetError, match="already exists"):
        covnet.crossval(TINY, overrides=array | {"data.fold": 1, "seed_everything": 5})
    assert metrics_of(covnet.resume(tmp_path / "array")) == metrics_of(whole)
