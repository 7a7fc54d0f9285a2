"""`covnet adapt`, on cohorts whose markers are drawn from a known model."""

import shutil

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from scipy.special import expit, logit
from sklearn.metrics import balanced_accuracy_score, roc_auc_score

import covnet
from covnet import CovnetError
from covnet.cli import main
from covnet.evaluation.summary import conclusion
from covnet.training import Classifier
from tests.cohorts import MARKER, write_cohort
from tests.runs import QUICKEST, TINY, contents, metrics_of, own_data, write_class_folders

CLASSES = np.array(["normal", "covid"])
TWO_MARKERS = {"model.branches.marker.columns": ["marker", "other"]}
NO_AUDIT = {"report": QUICKEST["report"]}


def markers(labels, seed, *, shift=0.0, marker=2.0, other=0.0):
    """Two markers with unit noise. Each class adds `marker` to one and `other` to the other."""
    rng = np.random.default_rng(seed)
    return {
        "marker": (rng.normal(size=len(labels)) + marker * labels + shift).round(3),
        "other": (rng.normal(size=len(labels)) + other * labels).round(3),
    }


def hospital(root, first, labels, classes=CLASSES, columns=None, **differences):
    rows = {"patient": [f"MRN{70000 + first + n}" for n in range(len(labels))]}
    rows |= {"label": classes[labels], **markers(labels, first, **differences), **(columns or {})}
    return own_data(write_cohort(root, rows, first))


def risks(model, values):
    columns = {name: column.astype(str) for name, column in values.items()}
    blank = torch.zeros(len(values["marker"]), 1, 1, 1)
    return model.mean_logits(model.each(blank, columns=columns)).softmax(1).detach().numpy()


def calls(model, values):
    return risks(model, values)[:, 1] > model.decision.threshold


def adapt(run, data, out, **options):
    return covnet.adapt(run, data, NO_AUDIT, out=out, **options)


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    """A run and a cross-validation at home, and a hospital where another marker shows disease."""
    folder = tmp_path_factory.mktemp("world")
    home = hospital(folder / "home", 0, np.arange(60) % 2)
    covnet.train(MARKER, home, TWO_MARKERS, {"run_dir": str(folder / "run")})
    covnet.crossval(MARKER, home, TWO_MARKERS, {"run_dir": str(folder / "folds"), "data.folds": 3})
    away = hospital(folder / "away", 100, 1 * (np.arange(48) % 4 == 0), **AWAY)
    for name in ("run", "folds"):
        adapt(folder / name, away, folder / f"adapted {name}")
    return folder, home, away


AWAY = {"shift": 2.0, "marker": 1.0, "other": 3.0}
NEW_LABELS = 1 * (np.arange(4000) % 4 == 0)


@pytest.mark.parametrize("name", ["run", "folds"])
def test_it_learns_the_hospital_and_gives_risks_at_its_prevalence(name, world):
    new = markers(NEW_LABELS, 1, **AWAY)
    before, after = (covnet.load(world[0] / folder) for folder in (name, f"adapted {name}"))
    assert balanced_accuracy_score(NEW_LABELS, calls(before, new)) < 0.65
    assert balanced_accuracy_score(NEW_LABELS, calls(after, new)) > 0.9
    assert roc_auc_score(NEW_LABELS, risks(after, new)[:, 1]) > 0.97
    truth = expit(new["marker"] - 2.5 + 3 * (new["other"] - 1.5) + logit(0.25))
    assert risks(after, new)[:, 1].mean() == pytest.approx(0.25, abs=0.05)
    assert np.abs(risks(after, new)[:, 1] - truth).mean() < 0.1


def test_the_report_has_the_paired_results_of_patients_who_were_left_out(world):
    folder, _, away = world
    run = folder / "adapted run"
    metrics, gain = metrics_of(run), pd.read_csv(run / "paper/gain.csv", index_col="metric")
    evaluated = covnet.evaluate(folder / "run", away)["patient"]
    patients = pd.read_csv(run / "patients.csv")
    assert patients["patient"].is_unique
    assert len(patients) == 48
    for name in gain.index:
        assert gain["baseline_value"][name] == pytest.approx(evaluated[name]["value"], abs=1e-4)
        assert gain["value"][name] == pytest.approx(metrics["patient"][name]["value"], abs=1e-4)
    expected = balanced_accuracy_score(patients["label"], patients["predicted"])
    assert gain["value"]["balanced_accuracy"] == pytest.approx(expected, abs=1e-4)
    assert "This is a gain." in (run / "report.html").read_text()
    compared = covnet.compare(run / "before", run, metrics=["balanced_accuracy"]).iloc[0]
    assert compared["low"] == pytest.approx(gain["low"]["balanced_accuracy"], abs=1e-4)


def test_a_patients_own_label_has_no_part_in_their_result(world, tmp_path, monkeypatch):
    """With the folds held fixed, another label for one patient leaves their fold's risks alone."""
    folder, _, away = world
    monkeypatch.setattr("covnet.adaptation.folds.deal_patients", lambda rows, *_: rows.index % 5)
    root = shutil.copytree(away["data"]["root"], tmp_path / "edited")
    first = pd.read_csv(adapt(folder / "run", own_data(root), tmp_path / "a") / "predictions.csv")
    table = pd.read_csv(root / "labels.csv")
    table.loc[table["patient"] == first["patient"][0], "label"] = "normal"
    table.to_csv(root / "labels.csv", index=False)
    second = pd.read_csv(adapt(folder / "run", own_data(root), tmp_path / "b") / "predictions.csv")
    assert (first["label"][0], second["label"][0]) == ("covid", "normal")
    is_same = (first["p_covid"] == second["p_covid"]).groupby(first["local_fold"]).all()
    assert is_same.tolist() == [True, False, False, False, False]


@pytest.mark.parametrize("name", ["run", "folds"])
def test_a_model_without_errors_keeps_its_answers(name, world, tmp_path):
    data = hospital(tmp_path / "easy", 200, 1 * (np.arange(20) % 4 == 0), marker=12, shift=-5)
    before = covnet.load(world[0] / name)
    after = covnet.load(adapt(world[0] / name, data, tmp_path / "out"))
    assert [record.change for record in after.adaptations] == ["none"]
    new = markers(NEW_LABELS[:400], 2)
    assert (calls(before, new) == calls(after, new)).all()
    assert np.array_equal(*(risks(model, new)[:, 1].argsort() for model in (before, after)))
    assert risks(after, new)[:, 1].mean() < risks(before, new)[:, 1].mean()


@pytest.mark.parametrize("name", ["sensitivity", "specificity"])
def test_the_threshold_reaches_what_was_asked_for(name, world, tmp_path):
    labels, harder = np.arange(80) % 2, AWAY | {"other": 1.0}
    data = hospital(tmp_path / "local", 300, labels, **harder)
    run = adapt(world[0] / "run", data, tmp_path / "out", **{name: 0.9})
    called = calls(covnet.load(run), markers(NEW_LABELS, 3, **harder))
    is_wanted = (name == "sensitivity") == NEW_LABELS
    assert (called == NEW_LABELS)[is_wanted].mean() == pytest.approx(0.9, abs=0.08)
    assert (called == NEW_LABELS)[~is_wanted].mean() < 0.7
    assert metrics_of(run)["adaptations"][0]["reached"][name] == pytest.approx(0.925)
    for level in ("patient", "slice"):
        assert metrics_of(run)[level][name]["value"] == pytest.approx(0.9, abs=0.06)


def test_nobody_whom_it_has_seen_is_adapted_on_or_tested(world, tmp_path):
    """The earlier runs are gone, and only the ids tell who is who."""
    folder = shutil.copytree(world[0] / "adapted folds", tmp_path / "first")
    ids = [*range(5), *range(100, 106), *range(500, 519)]
    parts = ["train"] * 24 + ["test"] * 6
    columns = {"patient": [f"MRN{70000 + n}" for n in ids], "part": parts}
    later = hospital(tmp_path / "later", 500, np.arange(30) % 2, columns=columns, **AWAY)
    assert covnet.evaluate(folder, later)["counts"]["patients"] == 19
    second = adapt(folder, later, tmp_path / "second")
    shutil.rmtree(folder)
    page, metrics = (second / "report.html").read_text(), metrics_of(second)
    assert (metrics["counts"]["patients"], metrics["known_patients"]) == (13, 11)
    assert "left out 11 patients" in page
    assert "held-out test set of 6 patients" in page
    assert [one.earlier["patients"] for one in covnet.load(second).adaptations] == [60, 108]
    tested = covnet.evaluate(second, later)
    assert (tested["counts"]["patients"], tested["protocol"]) == (6, "patient")
    for seen in world[1:]:
        with pytest.raises(CovnetError, match="trained on all"):
            covnet.evaluate(second, seen)


def test_an_export_is_adapted_and_exported_again(trained, tmp_path):
    root = write_class_folders(tmp_path / "local", ("non-covid", "covid"), patients=10)
    exported = covnet.export(trained, tmp_path / "sent", skip_onnx=True) / "model.ckpt"
    run = covnet.adapt(exported, own_data(root), out=tmp_path / "run", sensitivity=0.8)
    assert metrics_of(run)["protocol"] == "unverified"
    assert "Audit of the data" in (run / "report.html").read_text()
    again = covnet.export(run, tmp_path / "again")
    card = (again / "README.md").read_text()
    assert covnet.load(run).adaptations[0].earlier["weights"] in card
    assert "set for a sensitivity of 0.8" in card
    assert not any(b"person1" in content for content in contents(again).values())
    images = sorted(root.glob("covid/person100/*.png"))
    predicted = covnet.predict(again, *images, precision="32-true").slices["p_covid"]
    slices = covnet.load(run).canvas(torch.cat([covnet.read_scan(p).slices for p in images]))
    (graph,) = onnxruntime.InferenceSession(again / "model.onnx").run(
        None, {"slices": slices.numpy()}
    )
    assert graph[:, 1] == pytest.approx(predicted, abs=1e-4)
    assert not np.allclose(covnet.predict(trained, *images).slices["p_covid"], predicted, atol=1e-3)
    start = {"model.backbone.weights": str(run), "run_dir": tmp_path / "new"}
    with pytest.raises(CovnetError, match="were trained on"):
        covnet.train(TINY, own_data(root), overrides=start)


@pytest.mark.parametrize("head", ["attention", "knn", "bagging", "fc"])
def test_any_head_with_three_classes_is_adapted(head, tmp_path):
    classes, labels = np.array(["a", "b", "c"]), np.arange(45) % 3
    settings = {"model.head.kind": head, "run_dir": str(tmp_path / "run"), "trainer.max_epochs": 4}
    home = hospital(tmp_path / "home", 0, labels, classes)
    run = covnet.train(MARKER, home, TWO_MARKERS, settings)
    away = hospital(tmp_path / "away", 100, labels, classes, shift=4.0, other=4.0)
    gain = metrics_of(adapt(run, away, tmp_path / "out"))["gain"][0]
    assert gain["verdict"] == "better"
    new = np.arange(900) % 3
    answers = risks(covnet.load(tmp_path / "out"), markers(new, 4, shift=4.0, other=4.0))
    assert (answers.argmax(1) == new).mean() > 0.85
    with pytest.raises(CovnetError, match="two classes"):
        adapt(run, away, tmp_path / "other", sensitivity=0.8)


def test_training_an_adapted_model_again_drops_its_correction(world):
    from pytorch_lightning import Trainer

    from covnet.data.sets import Folder

    task = Classifier.load_from_checkpoint(world[0] / "adapted run")
    assert task.model.network.correction is not None
    quiet = {"logger": False, "enable_checkpointing": False, "max_epochs": 1}
    Trainer(accelerator="cpu", **quiet).fit(task, Folder(world[1]["data"]["root"]))
    assert (task.model.network.correction, task.model.adaptations) == (None, ())


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--data.folds=13"], "needs 13 of each class, and there are normal: 36, covid: 12"),
        (["--sensitivity=0.95"], "at least 19 patients of the class 'covid'"),
        (["--sensitivity=90"], "between 0 and 1"),
        (["--sensitivity=0.8", "--specificity=0.8"], "only one"),
        (["--model.head.kind=fc"], "no effect"),
        (["--trainer.max_epochs=3"], "no effect"),
        (["--data.canvas.size=64"], "no effect"),
        (["--data.protocol=published"], "no effect"),
    ],
)
def test_what_cannot_work_is_refused_and_leaves_nothing(words, message, world, tmp_path, capsys):
    data = ["--config=data/folder.yaml", f"--data.root={world[2]['data']['root']}"]
    assert main(["adapt", str(world[0] / "run"), *data, f"--out={tmp_path / 'out'}", *words]) == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_swapped_labels_are_refused_or_where_that_is_not_sure_named(world, tmp_path):
    swapped = {"data.rename": {"normal": "covid", "covid": "normal"}}
    plain = hospital(tmp_path / "plain", 200, np.arange(20) % 2, marker=4)
    with pytest.raises(CovnetError, match="labels may be swapped"):
        covnet.adapt(world[0] / "run", plain, swapped, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()
    run = covnet.adapt(world[0] / "run", world[2], swapped, NO_AUDIT, out=tmp_path / "out")
    assert "no labels are swapped" in (run / "report.html").read_text()


def test_other_commands_say_what_an_adapted_model_cannot_do(world, trained_unet, tmp_path):
    run, before = world[0] / "adapted run", contents(world[0] / "adapted run")
    refusals = {
        "no training to continue": lambda: covnet.resume(run),
        "no test set": lambda: covnet.evaluate(run),
        "Choose another folder.$": lambda: adapt(world[0] / "run", world[2], run),
        "Name the local patients": lambda: covnet.adapt(run),
        "U-Net": lambda: adapt(trained_unet, world[2], tmp_path),
    }
    for message, command in refusals.items():
        with pytest.raises(CovnetError, match=message):
            command()
    assert contents(run) == before


def test_a_target_that_calls_everyone_ill_is_named_first(world, tmp_path):
    labels = np.arange(24) % 2
    values = {"marker": np.r_[0, -9, labels[2:] + np.arange(22) / 20], "other": np.zeros(24)}
    data = hospital(tmp_path / "scans", 400, labels, columns=values)
    run = adapt(world[0] / "run", data, tmp_path / "out", sensitivity=0.9)
    metrics, patients = metrics_of(run), pd.read_csv(run / "patients.csv")
    assert conclusion(metrics).startswith("The saved model has a specificity of 0")
    area = roc_auc_score(patients["label"] == "covid", patients["p_covid"])
    assert metrics["patient"]["auc"]["value"] == pytest.approx(area)
