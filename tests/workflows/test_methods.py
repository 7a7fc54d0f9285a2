import pandas as pd
import pytest
import torch
from PIL import Image

import covnet
from covnet import CovnetError
from covnet.config.settings import Settings
from covnet.data.phantom import draw_patient
from covnet.models import HeadSpec
from covnet.runs import learning
from covnet.runs.stages import make_task
from tests.runs import (
    FITTED_HEADS,
    TINY,
    TINY_UNET,
    as_file,
    assert_same_weights,
    contents,
    metrics_of,
    own_data,
    write_class_folders,
)
from tests.scans import write_nifti

FROZEN = {"model.backbone.frozen": True}


def test_cov_caf_has_the_papers_feature_count():
    settings = Settings(["cov_caf.yaml", {"data": {"name": "phantoms", "people": 2, "depth": 1}}])
    assert make_task(settings, head=HeadSpec()).model.network.feature_counts == {
        "backbone": 512,
        "hog": 8100,
        "daisy": 400,
    }


@pytest.mark.parametrize("kind", FITTED_HEADS)
def test_the_test_part_has_no_say_in_a_fitted_head(kind, tmp_path):
    root = write_class_folders(tmp_path / "scans")
    paths = sorted(path.relative_to(root) for path in root.rglob("*.png"))

    def run(name, swap):
        rows = ["path,label,patient,part"]
        for path in paths:
            label, person, _ = path.parts
            part = {"0": "test", "1": "val"}.get(person[-1], "train")
            if swap and part == "test":
                label = "covid" if label == "normal" else "normal"
                Image.open(root / path).rotate(90).save(root / path)
            rows.append(f"{path},{label},{person},{part}")
        (root / "labels.csv").write_text("\n".join(rows))
        model = FROZEN | {"model.head.kind": kind, "model.backbone.keep": 20, "data.views": 2}
        return covnet.train(TINY, own_data(root), overrides=model | {"run_dir": tmp_path / name})

    first, second = run("first", swap=False), run("second", swap=True)
    assert_same_weights(first / "best.ckpt", second / "best.ckpt")
    assert metrics_of(second)["features"] == {"backbone": 20, "hu": 7}
    assert covnet.evaluate(second)["slice"] == metrics_of(second)["slice"]


def test_stages_share_one_split_and_are_not_repeated(tmp_path, monkeypatch):
    unet = as_file(TINY_UNET, tmp_path)
    model = {"segmenter": unet, "pretrain": {}, "head.kind": "svm", "branches.hu.region": "lesions"}
    run = tmp_path / "run"
    with monkeypatch.context() as patch:
        patch.setattr(learning, "fit_head", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            covnet.train(TINY, {"model": model}, overrides={"run_dir": run})
    stages = [run / "stage-unet", run / "stage-cnn"]
    before = [contents(stage) for stage in stages]
    covnet.resume(run)
    assert [contents(stage) for stage in stages] == before

    splits = [pd.read_csv(folder / "split.csv")[["path", "part"]] for folder in (run, *stages)]
    assert all(map(splits[0].equals, splits))
    network, cnn = covnet.load(run).network, covnet.load(stages[1]).network
    for fused, alone in (
        (network.unet, covnet.load(stages[0]).unet),
        (network.branches["backbone"].extractor, cnn.branches["backbone"].extractor),
    ):
        torch.testing.assert_close(fused.state_dict(), alone.state_dict(), rtol=0, atol=0)

    metrics = metrics_of(run)
    (run / "metrics.json").unlink()
    assert metrics_of(covnet.resume(run)) == metrics


@pytest.mark.parametrize(
    ("settings", "remedy"),
    [
        ({"model.head.kind": "svm"}, "frozen.yaml"),
        (FROZEN | {"model.head.kind": "knn", "model.window": {}}, "drop any window"),
        ({"model.pretrain": {}, "model.branches.hu.keep": 8}, "keep 8 features, but has 7"),
        ({"model.backbone.keep": 8}, "Freeze it"),
        ({"model.branches.hu.region": "lesions", "model.segmenter": "demo.yaml"}, "U-Net's recipe"),
        (FROZEN | {"model.pretrain": {}}, "--model.pretrain=null"),
        (FROZEN | {"model.head.kind": "svm", "data.views": 2000}, "linear_svm"),
        ({"data": {"name": "merged", "sets": {"phantoms": {"labels": {"flu": "x"}}}}}, "Map each"),
    ],
)
def test_what_cannot_work_is_refused_before_training(settings, remedy, tmp_path):
    with pytest.raises(CovnetError, match=remedy):
        covnet.train(TINY, settings, overrides={"run_dir": tmp_path / "run"})
    assert not (tmp_path / "run").exists()


def test_datasets_merge_under_a_mapping_of_labels(tmp_path):
    first = write_class_folders(tmp_path / "a", ("Normal", "covid"))
    second = write_class_folders(tmp_path / "b", ("normal", "cap", "other"), patients=7)
    for image in second.rglob("*.png"):
        Image.open(image).rotate(180).save(image)
    labels = {"normal": "normal", "CAP": "pneumonia", "other": None}
    sets = {
        "a": {"name": "folder", "root": str(first)},
        "b": {"name": "folder", "root": str(second), "labels": labels},
    }
    data = {"data": {"name": "merged", "sets": sets}}
    run = covnet.train(TINY, data, overrides={"run_dir": tmp_path / "run"})
    patients = pd.read_csv(run / "split.csv").groupby("label")["patient"].nunique()
    assert patients.to_dict() == {"Normal": 13, "covid": 6, "pneumonia": 7}
    assert covnet.evaluate(run)["slice"] == metrics_of(run)["slice"]


def test_a_volumes_slices_are_labelled_by_its_mask(tmp_path):
    for seed in range(5):
        phantom = draw_patient([4000, seed], diseased=True, slices=4, size=64)
        phantom.lesions[:2] = False
        write_nifti(tmp_path / f"images/{seed}.nii.gz", phantom.slices)
        write_nifti(tmp_path / f"lesions/{seed}.nii.gz", phantom.lesions)
        write_nifti(tmp_path / f"lungs/{seed}.nii.gz", phantom.lungs)
    data = {"data.root": tmp_path, "data.open_lungs": "all", "run_dir": tmp_path / "run"}
    staged = {
        "model.segmenter": as_file(TINY_UNET, tmp_path),
        "model.branches.hu.region": "lesions",
    }
    by_slice = data | {"data.protocol": "published", "run_dir": tmp_path / "staged"}
    run = covnet.train(TINY, "data/masks.yaml", staged, overrides=by_slice)
    parts = [pd.read_csv(folder / "split.csv")["part"] for folder in (run, run / "stage-unet")]
    assert parts[0].equals(parts[1])

    run = covnet.train(TINY, "data/masks.yaml", overrides=data)
    assert pd.read_csv(run / "predictions.csv")["label"].tolist() == ["clear"] * 2 + ["lesion"] * 2
    assert pd.read_csv(run / "scans.csv")["label"].tolist() == ["lesion"]
    assert covnet.evaluate(run)["slice"] == metrics_of(run)["slice"]
