import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import LogisticRegression

from covnet.adaptation.regression import fit_correction
from covnet.adaptation.targets import Target
from covnet.data.splits import deal_patients
from covnet.models.correction import Correction


def corrected(logits, features, labels, weights, **options):
    correction = fit_correction(logits, features, labels, weights, **options)
    return correction(torch.from_numpy(logits), torch.from_numpy(features))


@pytest.fixture
def rows():
    rng = np.random.default_rng(0)
    labels = np.arange(90) % 3
    features = (5 + 3 * rng.normal(size=(90, 6)) + labels[:, None]).astype(np.float32)
    return features, labels, rng.uniform(0.2, 1, 90)


def test_without_an_earlier_answer_it_is_scikit_learns_ridge_regression(rows):
    features, labels, weights = rows
    blank = np.zeros((90, 3), np.float32)
    logits = corrected(blank, *rows, calibration_slope=0.5, only_intercepts=False)
    mean = np.average(features, 0, weights)
    scaled = features / np.sqrt(np.average((features - mean) ** 2, 0, weights).sum())
    reference = LogisticRegression(C=1 / (2 * 0.04), tol=1e-8).fit(scaled, labels, weights)
    assert (0.5 * logits).softmax(1).numpy() == pytest.approx(
        reference.predict_proba(scaled), abs=3e-3
    )


def test_a_new_threshold_moves_all_rows_alike_until_the_classes_are_met(rows):
    features, labels, weights = rows
    before = features[:, :3] * np.float32(0.3) + np.float32([4, 0, 0])
    after = corrected(before, *rows, calibration_slope=1, only_intercepts=True)
    assert np.ptp(after.numpy() - before, axis=0) == pytest.approx(0, abs=1e-5)
    assert weights @ after.softmax(1).numpy() == pytest.approx(np.bincount(labels, weights), 1e-2)


def test_two_corrections_in_turn_are_one():
    torch.manual_seed(0)
    first, second = Correction(4, 3), Correction(4, 3)
    for tensor in (*first.buffers(), *second.buffers()):
        tensor.normal_()
    logits, features = torch.randn(5, 3), torch.randn(5, 4)
    expected = second(first(logits, features), features)
    first.extend(second)
    torch.testing.assert_close(first(logits, features), expected)


@pytest.mark.parametrize("name", ["sensitivity", "specificity"])
@pytest.mark.parametrize(("share", "patients"), [(0.9, 9), (0.8, 14), (0.9, 39)])
def test_new_patients_reach_the_target_on_average(name, share, patients):
    """Scores are uniform, so a threshold is its own specificity."""
    rng, target = np.random.default_rng(0), Target(**{name: share})
    is_positive = pd.Series([name == "sensitivity"] * patients)
    draws = (pd.Series(rng.random(patients)) for _ in range(600))
    threshold = np.mean([target.threshold(scores, is_positive) for scores in draws])
    assert (threshold if name == "specificity" else 1 - threshold) == pytest.approx(
        share, abs=0.012
    )


def test_five_patients_of_a_class_reach_all_five_folds():
    sizes = np.random.default_rng(0).integers(1, 300, 17)
    patients = pd.DataFrame({"patient": list("abcdefghijklmnopq"), "label": [*"x" * 5, *"y" * 12]})
    table = patients.loc[patients.index.repeat(sizes)].reset_index(drop=True)
    table["fold"] = deal_patients(table, 5, seed=3)
    assert table.groupby("patient")["fold"].nunique().eq(1).all()
    assert table.groupby("label")["fold"].nunique().eq(5).all()
