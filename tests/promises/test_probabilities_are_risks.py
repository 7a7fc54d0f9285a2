"""Probabilities are risks, under every head, loss and rule for scans.

The cohorts are drawn from a known model, so each row's true risk is known.
"""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.special import expit, logit, softmax
from sklearn.linear_model import LogisticRegression

import covnet
from covnet.inference.calibration import Calibration
from covnet.inference.decision import Decision
from covnet.inference.table import slice_table
from covnet.training.deciding import DecisionFitter
from tests.cohorts import MARKER, write_cohort
from tests.runs import FITTED_HEADS, own_data

CLASSES = ["normal", "covid"]
PREVALENCE, SEPARATION = 0.2, 1.5
TRAINED = {"model": {"head": {"kind": "fc", "hidden": []}, "optimizer.lr": 0.1}}
MODELS = {kind: {"model.head.kind": kind} for kind in FITTED_HEADS} | {
    "15 neighbours": {"model.head": {"kind": "knn", "neighbours": 15}},
    "cross-entropy": TRAINED,
    "unweighted": TRAINED | {"model.balance": False},
    "class weights": TRAINED | {"model.balance": {"covid": 20}},
    "focal": TRAINED | {"model.loss": {"name": "focal", "gamma": 4}},
    "smoothing": TRAINED | {"model.loss.label_smoothing": 0.5},
}
SMOOTH = [name for name in MODELS if name not in ("knn", "bagging", "adaboost", "rusboost", "svm")]


def true_risk(marker):
    return expit(SEPARATION * (marker - SEPARATION / 2) + logit(PREVALENCE))


@pytest.fixture(scope="module")
def cohort(tmp_path_factory):
    rng, count = np.random.default_rng(0), 450
    ill = np.arange(count) % 5 == 0
    markers = (rng.normal(size=count) + SEPARATION * ill).round(3)
    rows = {
        "patient": [f"MRN{70000 + number}" for number in range(count)],
        "label": np.array(CLASSES)[ill.astype(int)],
        "marker": markers,
        "part": np.repeat(["train", "val", "test"], count // 3),
    }
    return write_cohort(tmp_path_factory.mktemp("cohort"), rows)


@pytest.mark.parametrize("name", MODELS)
def test_a_model_gives_the_true_risks(name, cohort, tmp_path):
    settings = {"trainer": {"max_epochs": 6, "limit_test_batches": 0}, "run_dir": str(tmp_path)}
    model = covnet.load(covnet.train(MARKER, own_data(cohort), MODELS[name], settings))
    rng = np.random.default_rng(1)
    markers = rng.normal(size=2000) + SEPARATION * (rng.random(2000) < PREVALENCE)
    blank, columns = torch.zeros(2000, 1, 1, 1), {"marker": markers.astype(str)}
    risks = model.mean_logits(model.each(blank, columns=columns)).softmax(1)[:, 1].detach().numpy()
    assert risks.mean() == pytest.approx(PREVALENCE, abs=0.05)
    if name in SMOOTH:
        assert np.abs(risks - true_risk(markers)).mean() < 0.06
        assert risks[true_risk(markers) > 0.7].mean() > 0.6


def patients(rng, count, slices, scans):
    """The slice table of a network with balanced classes. Few slices of an ill scan show it."""
    ill = np.repeat(np.arange(count) % 3 == 0, scans * slices)
    shows = ill & (rng.random(len(ill)) < 0.2)
    positive = expit(1.5 * rng.normal(size=len(ill)) + 3 * shows - 1)
    rows = pd.DataFrame(
        {"scan": np.arange(len(ill)) // slices, "label": np.array(CLASSES)[1 * ill]}
    )
    rows = rows.assign(patient=(rows["scan"] // scans).astype(str), scan=rows["scan"].astype(str))
    return slice_table(rows, np.column_stack([1 - positive, positive]), CLASSES)


@pytest.mark.parametrize("scans", [1, 3])
@pytest.mark.parametrize("pooling", ["mean", "top_quarter", "max"])
def test_each_level_has_the_mean_risk_of_its_prevalence(pooling, scans, monkeypatch):
    monkeypatch.setattr("covnet.training.deciding.choose_rule", lambda *_, **__: Decision(pooling))
    rng = np.random.default_rng(2)
    validation, test = (patients(rng, 300, 8, scans) for _ in range(2))
    decision = DecisionFitter(validation, CLASSES, np.ones(2)).fit(validation)
    assert Decision.from_stored(decision.stored()) == decision
    slices = slice_table(test, test[["p_normal", "p_covid"]].to_numpy(), CLASSES, decision.slices)
    by_scan = decision.scan_table(slices, CLASSES)
    highest = by_scan.loc[by_scan.groupby("patient")["p_covid"].idxmax()]
    for table in (slices, by_scan, decision.as_patients(highest, CLASSES)):
        assert table["p_covid"].mean() == pytest.approx(1 / 3, abs=0.04)
    uncalibrated = Decision(pooling).scan_table(test, CLASSES)
    assert by_scan["predicted"].equals(uncalibrated["predicted"])


def test_the_patients_table_has_the_patients_risks(tmp_path):
    rng = np.random.default_rng(3)
    rows = [
        {"patient": f"MRN{70000 + n}", "visit": f"v{visit}", "label": CLASSES[n % 3 == 0]}
        | {
            "marker": round(rng.normal() + (n % 3 == 0), 3),
            "part": ["train", "val", "test"][n // 36],
        }
        for n in range(108)
        for visit in range(4)
    ]
    data = own_data(write_cohort(tmp_path / "scans", rows))
    run = covnet.train(MARKER, data, {"run_dir": str(tmp_path / "run")})
    for name in ("predictions.csv", "scans.csv", "patients.csv"):
        assert pd.read_csv(run / name)["p_covid"].mean() == pytest.approx(1 / 3, abs=0.09)


def test_with_many_patients_the_calibration_is_scikit_learns_logistic_regression():
    rng = np.random.default_rng(4)
    logits = rng.normal(size=20000)
    labels = (rng.random(20000) < expit(2 * logits - 1)).astype(int)
    probabilities = softmax(np.column_stack([0 * logits, logits]), 1)
    fitted = Calibration().fitted(probabilities, labels, np.bincount(labels), len(labels))
    reference = LogisticRegression(C=1e9).fit(logits[:, None], labels)
    expected = reference.predict_proba(logits[:, None])
    np.testing.assert_allclose(fitted.risks(probabilities), expected, atol=2e-3)
    np.testing.assert_allclose(fitted.inverse(fitted.risks(probabilities)), probabilities)


def test_a_few_patients_without_an_error_do_not_make_a_model_certain():
    probabilities = np.array([[0.8, 0.2], [0.7, 0.3], [0.3, 0.7], [0.2, 0.8]])
    fitted = Calibration().fitted(probabilities, np.array([0, 0, 1, 1]), np.ones(2), 4)
    assert 0.8 < fitted.risks(probabilities).max() < 0.95
