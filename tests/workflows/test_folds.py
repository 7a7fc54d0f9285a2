"""Pooled results cover everyone once, or are not written."""

import shutil

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import covnet
from covnet import CovnetError
from covnet.config.settings import Settings
from covnet.data import assembly
from covnet.models.weights import weights_hash
from covnet.runs.stages import make_task
from tests.runs import QUICKEST, TINY, contents, metrics_of, own_data, write_images

PEOPLE = 18
LOGISTIC = {"model.head.kind": "logistic"}
BY_HOSPITAL = {"data.group": "hospital"}
POOLED = {"metrics.json", "predictions.csv", "scans.csv", "patients.csv", "report.html", "paper"}


@pytest.fixture
def root(tmp_path):
    rows = []
    for n in range(PEOPLE):
        write_images(tmp_path / "scans", n, [f"{n}.png"], diseased=n % 2 == 1)
        rows.append(
            (f"{n}.png", ("normal", "covid")[n % 2], f"MRN{7000 + n}", "ACE"[n // 6], "train")
        )
    table = pd.DataFrame(rows, columns=["path", "label", "patient", "hospital", "part"])
    table.to_csv(tmp_path / "scans/labels.csv", index=False)
    return tmp_path / "scans"


def crossval(root, *settings, name="run"):
    data = own_data(root, folds=3)
    return covnet.crossval(
        QUICKEST, LOGISTIC, data, *settings, {"run_dir": str(root.parent / name)}
    )


def edit(root, rows, column, value):
    table = pd.read_csv(root / "labels.csv")
    table.loc[rows, column] = value
    table.to_csv(root / "labels.csv", index=False)


def pooled(run):
    return POOLED & {path.name for path in run.iterdir()}


def test_each_fold_starts_from_its_own_weights_and_the_first_from_the_runs():
    def start(fold, seed=0):
        settings = Settings([TINY], {"data.fold": fold, "seed_everything": seed})
        return weights_hash(make_task(settings).model)

    starts = [start(fold, seed) for seed in (0, 1) for fold in range(3)]
    assert len(set(starts)) == 6
    assert (start(None), start(2)) == (starts[0], starts[2])


@pytest.mark.parametrize(
    "settings", [{}, BY_HOSPITAL, {"test": False}, BY_HOSPITAL | {"test": False}]
)
def test_resume_trains_whichever_folds_are_missing(settings, root):
    run = crossval(root, settings)
    results = run if settings.get("test", True) else run / "validation"
    expected = metrics_of(results)
    for missing in ([0], [1], [2], [0, 1, 2]):
        for fold in missing:
            shutil.rmtree(run / f"fold-{fold}")
        covnet.resume(run)
        assert metrics_of(results) == expected
        assert sorted(path.parent.name for path in run.glob("*/best.ckpt")) == [
            f"fold-{fold}" for fold in range(3)
        ]


@pytest.mark.parametrize("settings", [{}, BY_HOSPITAL])
def test_no_command_uses_the_rest_of_the_folds(settings, root, tmp_path):
    whole = crossval(root, settings)
    for fold, is_pooled in ((0, True), (1, True), (2, True), (2, False)):
        run = shutil.copytree(whole, tmp_path / f"without-{fold}-{is_pooled}")
        shutil.rmtree(run / f"fold-{fold}")
        commands = [
            (covnet.load, run),
            (covnet.evaluate, run),
            (covnet.evaluate, run, own_data(root)),
            (covnet.export, run, tmp_path / "model"),
            (covnet.predict, run, root / "0.png"),
            *[(covnet.compare, whole, run)] * is_pooled,
        ]
        if not is_pooled:
            (run / "metrics.json").unlink()
        for command, *arguments in commands:
            with pytest.raises(CovnetError, match=r"not a whole cross-validation.*--resume"):
                command(*arguments)
        assert covnet.load(run / f"fold-{(fold + 1) % 3}").classes == ["normal", "covid"]


def drop(root):
    pd.read_csv(root / "labels.csv")[1:].to_csv(root / "labels.csv", index=False)


@pytest.mark.parametrize(
    ("settings", "change", "cause"),
    [
        (BY_HOSPITAL, lambda root: edit(root, [16, 17], "hospital", "A"), "another hospital: 2"),
        (BY_HOSPITAL, lambda root: edit(root, [0], "hospital", "E"), "another hospital: 1"),
        (BY_HOSPITAL, lambda root: edit(root, range(12, 18), "hospital", "B"), "another hospital"),
        ({}, lambda root: edit(root, [0, 1], "part", "test"), "another `part`: 2"),
        ({}, drop, "missing: 1"),
    ],
)
def test_a_fold_that_would_not_fit_is_refused_before_training(settings, change, cause, root):
    for fold in (0, 1):
        run = crossval(root, settings, {"data.fold": fold})
    change(root)
    before = contents(run)
    with pytest.raises(CovnetError, match="has changed"):
        covnet.resume(run)
    with pytest.raises(CovnetError, match=cause):
        crossval(root, settings, {"data.fold": 2})
    assert contents(run) == before
    assert not pooled(run)


def test_a_hospital_that_a_fold_was_only_trained_on_cannot_change_either(root):
    run = crossval(root, BY_HOSPITAL, {"data.fold": 0})
    edit(root, [16, 17], "hospital", "F")
    with pytest.raises(CovnetError, match="the column 'hospital'"):
        covnet.resume(run)


def test_pooled_results_follow_their_folds(root, monkeypatch):
    run = covnet.crossval(TINY, own_data(root, folds=3), {"run_dir": str(root.parent / "run")})
    covnet.resume(run / "fold-1", {"trainer.max_epochs": 3})
    lengths = pd.read_json(run / "report.json", typ="series")["histories"]
    assert list(map(len, lengths)) == [2, 3, 2]

    def fail(*_):
        raise CovnetError("Stopped")

    monkeypatch.setattr("covnet.training.classifier.Classifier.losses", fail)
    with pytest.raises(CovnetError, match="Stopped"):
        covnet.resume(run, {"trainer.max_epochs": 4})
    assert not pooled(run)


def test_a_new_fold_finds_data_that_has_moved(root):
    run = crossval(root, {"data.fold": 0})
    moved = root.rename(root.with_name("moved"))
    expected = metrics_of(covnet.resume(run, {"data.root": moved}))
    shutil.rmtree(run / "fold-0")
    assert metrics_of(covnet.resume(run)) == expected


def test_folds_that_do_not_belong_together_are_not_pooled(root, tmp_path):
    whole = crossval(root)
    run = shutil.copytree(whole, tmp_path / "copied")
    shutil.rmtree(run / "fold-2")
    shutil.copytree(run / "fold-1", run / "fold-2")
    with pytest.raises(CovnetError, match="several folds test"):
        covnet.evaluate(run)
    with pytest.raises(CovnetError, match=r"the setting data\.fold"):
        covnet.resume(run)
    (run / "fold-2/sources.json").unlink()  # as in a run of an earlier release
    with pytest.raises(CovnetError, match="cannot be pooled: several folds test"):
        covnet.resume(run)
    assert not pooled(run)

    table = whole / "fold-1/predictions.csv"
    pd.read_csv(table)[1:].to_csv(table, index=False)
    with pytest.raises(CovnetError, match="results of fold-1 are not those of its test set"):
        covnet.resume(whole)
    assert not pooled(whole)


@pytest.mark.parametrize("hospital", ["B", "Z"])
def test_a_hospital_whose_scans_are_all_left_out_has_no_fold(hospital, root):
    Image.fromarray(np.random.default_rng(0).integers(0, 255, (64, 64), "u1")).save(root / "x.png")
    with (root / "labels.csv").open("a") as table:
        table.write(f"x.png,covid,MRN1234,{hospital},train\n")
    run = crossval(root, BY_HOSPITAL)
    metrics = metrics_of(run)
    assert [fold["group"] for fold in metrics["folds"]] == ["A", "C", "E"]
    assert metrics["counts"]["patients"] == PEOPLE
    assert not (run / "fold-3").exists()
    assert covnet.evaluate(run)["counts"] == metrics["counts"]
    for name, tasks in (("first", (3, 1, 0, 2)), ("last", (0, 1, 2, 3))):
        for fold in tasks:
            array = crossval(root, BY_HOSPITAL, {"data.fold": fold}, name=name)
        assert metrics_of(array) == metrics
        assert len(covnet.load(array).folds) == 3
    with pytest.raises(CovnetError, match="Folds count from 0"):
        crossval(root, BY_HOSPITAL, {"data.fold": 4}, name="last")


@pytest.mark.parametrize("staged", [False, True])
def test_resuming_adopts_the_groups_that_finished_folds_inferred(staged, root, monkeypatch):
    pd.read_csv(root / "labels.csv")[["path", "label"]].to_csv(root / "labels.csv", index=False)
    stages = {"model": TINY["model"] | {"head": {"kind": "logistic"}, "pretrain": {"hidden": []}}}
    with monkeypatch.context() as patch:
        groups = [f"inferred-{n // 4 * 2 + n % 2:04}" for n in range(PEOPLE)]
        patch.setattr(assembly, "name_patients", lambda _: groups)
        run = crossval(root, stages if staged else {}, {"data.fold": 1})
    for name in ("split.csv", "predictions.csv"):  # such groups were once scored as scans
        table = pd.read_csv(run / "fold-1" / name)
        table.assign(scan=table["patient"]).to_csv(run / "fold-1" / name, index=False)
    tested = pd.read_csv(covnet.resume(run) / "predictions.csv").set_index("path")
    assert tested["patient"].to_dict() == {f"{n}.png": group for n, group in enumerate(groups)}
    assert tested["scan"].tolist() == tested.index.tolist()
    assert len(tested) == PEOPLE
