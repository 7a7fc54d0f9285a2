"""Rare classes, folds and inferred groups, as the commands report them."""

import html

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from sklearn.metrics import roc_auc_score

import covnet
from covnet.cli import main
from covnet.evaluation.summary import summary
from tests.cohorts import MARKER, crossval, write_cohort
from tests.runs import QUICKEST, as_file, metrics_of, own_data, write_images


def people(count, is_ill, marker, **columns):
    return [
        {"patient": f"MRN{7000 + n}", "label": "covid" if is_ill(n) else "normal"}
        | {name: value(n) for name, value in {"marker": marker, **columns}.items()}
        for n in range(count)
    ]


@pytest.fixture(scope="module")
def rare(tmp_path_factory):
    noise = np.random.default_rng(0).normal(size=80)
    rows = people(80, lambda n: n % 10 == 0, lambda n: round(1.5 * (n % 10 == 0) + noise[n], 2))
    return write_cohort(tmp_path_factory.mktemp("rare"), rows)


@pytest.mark.parametrize("head", ["logistic", "attention", "svm", "bagging", "fc"])
def test_probabilities_are_risks_and_the_rare_class_is_still_called(head, rare, tmp_path):
    model = {"model.head.kind": head}
    if head == "fc":
        model |= {"model.head.hidden": [], "model.optimizer.lr": 0.1}
    run = crossval(rare, tmp_path / "run", model, folds=4)
    table, found = pd.read_csv(run / "patients.csv"), metrics_of(run)["patient"]
    assert 0.05 < table["p_covid"].mean() < 0.18
    assert found["calibration_error"]["value"] < 0.12
    assert (table["predicted"] == "covid").sum() > (table["p_covid"] > 0.5).sum()
    for fold, own in enumerate(metrics_of(run)["folds"]):
        scans = pd.read_csv(run / f"fold-{fold}/scans.csv")
        called = scans["p_covid"] > own["decision"]["threshold"]
        assert called.equals(scans["predicted"] == "covid")


def test_a_scans_risk_is_at_the_prevalence_of_scans(tmp_path):
    noise = np.random.default_rng(0).normal(size=80).round(2)
    rows = people(80, lambda n: n % 4 == 0, noise.__getitem__)
    rows = [row for row in rows for _ in range(6 if row["label"] == "covid" else 1)]
    run = crossval(write_cohort(tmp_path / "scans", rows), tmp_path / "run", folds=3)
    means = [pd.read_csv(run / name)["p_covid"].mean() for name in ("predictions.csv", "scans.csv")]
    assert means == pytest.approx([60 / 90, 10 / 40], abs=0.08)


def test_every_interface_gives_the_same_risks(rare, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    model = {
        "model": {"branches": {"hu": {}}, "head": {"kind": "logistic"}},
        "data.canvas.size": 64,
    }
    run = covnet.crossval(
        QUICKEST, model, own_data(rare, folds=3), {"run_dir": str(tmp_path / "r")}
    )
    slices = covnet.read_scan(rare / "0.png").slices
    for source in (run, run / "fold-0"):
        (risk,) = covnet.predict(source, rare / "0.png").slices["p_covid"]
        assert covnet.load(source).decision.slices.factors[1] < 0.3
        assert covnet.load(source)(slices).softmax(1)[0, 1].item() == pytest.approx(risk, abs=1e-4)
    folder = covnet.export(source, tmp_path / "export")
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    assert session.run(None, {"slices": slices.numpy()})[0][0, 1] == pytest.approx(risk, abs=1e-3)
    assert torch.equal(covnet.load(folder)(slices), covnet.load(source)(slices))


def test_left_out_hospitals_are_ranked_each_by_its_own_model(tmp_path):
    def site(n):
        return "ABCD"[n // 16]

    def is_ill(n):
        return site(n) != "D" and n % 16 < {"A": 12, "B": 8, "C": 4}[site(n)]

    rows = people(56, is_ill, lambda n: is_ill(n) + 0.6 * (n // 16 == 2) + n % 5 / 2, site=site)
    run = crossval(write_cohort(tmp_path / "scans", rows), tmp_path / "run", group="site")
    table = pd.read_csv(run / "patients.csv")
    sites = [(own["label"] == "covid", own["margin"]) for _, own in table.groupby("site")][:3]
    pairs = [ill.sum() * (~ill).sum() for ill, _ in sites]
    expected = np.average([roc_auc_score(*own) for own in sites], weights=pairs)
    assert metrics_of(run)["patient"]["auc"]["value"] == pytest.approx(expected)
    assert "The group D has no slice of covid" in summary(metrics_of(run))
    assert "A group lacks a class" in (run / "report.html").read_text(encoding="utf-8")


def test_other_folds_compare_each_patient_with_themselves(tmp_path):
    noise = [1, 0.6] @ np.random.default_rng(0).normal(size=(2, 80))
    rows = people(
        80, lambda n: n % 2, lambda n: n % 2 + noise[n], b=lambda n: n % 2 * 1.8 + noise[n]
    )
    root = write_cohort(tmp_path / "scans", rows)
    first = crossval(root, tmp_path / "a")
    second = crossval(root, tmp_path / "b", {"model.branches.marker.columns": ["b"]}, folds=4)
    assert covnet.compare(first, second, metrics=["auc"])["verdict"].tolist() == ["better"]


def test_inferred_groups_are_not_scored_as_patients(tmp_path, capsys):
    for number in range(12):
        folder = tmp_path / "scans" / ("covid", "normal")[number % 2]
        write_images(
            folder, number, [f"{number}{n}.png" for n in range(8)], diseased=not number % 2
        )
    run, config = (
        tmp_path / "run",
        as_file(QUICKEST | own_data(tmp_path / "scans", folds=3), tmp_path),
    )
    assert main(["crossval", f"--config={config}", f"--run_dir={run}"]) == 0
    metrics, table = metrics_of(run), pd.read_csv(run / "predictions.csv")
    groups = table["patient"].nunique()
    assert groups < 24
    assert metrics["patient"]["accuracy"] == metrics["scan"]["accuracy"]
    assert metrics["counts"] == {"slices": 96, "scans": 96, "patients": groups}
    assert "by patient" not in capsys.readouterr().out
    for name in ("report.html", "paper/methods.txt"):
        assert f"On 96 test images in {groups} inferred groups" in (run / name).read_text("utf-8")
    assert set(pd.read_csv(run / "paper/results.csv")["level"]) == {"slice"}


def test_the_conclusion_starts_with_too_few_patients_and_a_better_shortcut(tmp_path):
    noise = np.random.default_rng(1).normal(size=40).round(2)
    root = write_cohort(tmp_path / "scans", people(40, lambda n: n % 2, noise.__getitem__))
    for n in range(1, 40, 2):  # the ill patients' scanner has another image size
        Image.open(root / f"{n}.png").resize((72, 72)).save(root / f"{n}.png")
    settings = {"run_dir": tmp_path / "run", "report.audit": True}
    run = covnet.train(MARKER, own_data(root), overrides=settings)
    page = (run / "report.html").read_text(encoding="utf-8")
    conclusion = html.unescape(page.split('class="conclusion">')[1].split("</p>")[0])
    assert conclusion.startswith("Too few patients were tested to judge this model: only 4 of")
    assert conclusion.index("image size (AUC 1.000)") < conclusion.index("On 8 test patients")
    assert covnet.predict(run, root / "labels.csv").track_record.startswith(conclusion)


def test_a_shortcut_must_beat_the_model_on_the_runs_own_folds(tmp_path):
    """The image size tells the class in each hospital, but the other way round in the second."""
    noise = np.random.default_rng(1).normal(size=40).round(2)
    rows = people(40, lambda n: n % 2, noise.__getitem__, hospital=lambda n: "AB"[n // 20])
    root = write_cohort(tmp_path / "scans", rows)
    for n in range(1, 40, 2):
        Image.open(root / f"{n}.png").resize([(72, 72), (56, 56)][n // 20]).save(root / f"{n}.png")
    run = crossval(root, tmp_path / "run", {"report.audit": True}, group="hospital")
    metrics = metrics_of(run)
    assert metrics["shortcuts"]["The label from image size"]["value"] == 1
    assert metrics["shortcuts_on_test_set"]["image size"]["value"] <= 0.5
    assert "image size (AUC" not in (run / "paper/methods.txt").read_text(encoding="utf-8")


def test_the_audit_flags_a_confounder_of_a_rare_class(tmp_path):
    number = np.arange(53)
    is_ill, is_male = number < 12, (number < 11) | (number > 50)
    rows = {"patient": [f"MRN{70000 + n}" for n in number], "sex": np.where(is_male, "M", "F")}
    root = write_cohort(tmp_path, rows | {"label": np.where(is_ill, "covid", "normal")})
    findings = {finding["check"]: finding for finding in covnet.audit(own_data(root)).findings}
    assert findings["The label from sex alone"]["flagged"]
