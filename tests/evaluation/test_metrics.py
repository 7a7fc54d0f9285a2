import numpy as np
import pandas as pd
import pytest
import torch
from scipy import special, stats
from sklearn import metrics as reference
from torchmetrics.functional.classification import (
    binary_calibration_error,
    multiclass_calibration_error,
)

from covnet.evaluation.classification import classification_metrics
from covnet.evaluation.metrics import _one_against_rest, estimates
from covnet.evaluation.operating_point import at_cuts
from covnet.evaluation.results import Results
from covnet.inference.decision import Decision, choose_cuts, choose_decision
from covnet.inference.table import slice_table
from tests.evaluation.simulation import BINARY, simulated


def values(table, classes):
    return {
        name: figure["value"] for name, figure in classification_metrics(table, classes).items()
    }


def test_binary_figures_equal_scikit_learns():
    table = simulated(np.random.default_rng(0), 30)
    tied = (table["p_ill"] * 20).astype(int) / 20 + 0.025
    table = table.assign(p_ill=tied, p_clear=1 - tied)
    truth, called = table["label"] == "ill", table["predicted"] == "ill"
    assert values(table, BINARY) == pytest.approx(
        {
            "accuracy": reference.accuracy_score(truth, called),
            "auc": reference.roc_auc_score(truth, table["p_ill"]),
            "balanced_accuracy": reference.balanced_accuracy_score(truth, called),
            "sensitivity": reference.recall_score(truth, called),
            "specificity": reference.recall_score(~truth, ~called),
            "ppv": reference.precision_score(truth, called),
            "npv": reference.precision_score(~truth, ~called),
            "f1": reference.f1_score(truth, called),
            "youden": reference.balanced_accuracy_score(truth, called, adjusted=True),
            "error_rate": reference.zero_one_loss(truth, called),
            "brier": reference.brier_score_loss(truth, table["p_ill"]),
            "calibration_error": binary_calibration_error(
                torch.tensor(table["p_ill"].to_numpy()), torch.tensor(truth.to_numpy()), 10
            ).item(),
        }
    )


def test_multiclass_figures_equal_scikit_learns():
    rng, classes = np.random.default_rng(1), list("abc")
    truth = rng.integers(3, size=200)
    probabilities = special.softmax(rng.normal(size=(200, 3)) + np.eye(3)[truth], 1)
    rows = pd.DataFrame({"patient": np.arange(200) // 5, "label": np.array(classes)[truth]})
    found, called = (
        values(slice_table(rows, probabilities, classes), classes),
        probabilities.argmax(1),
    )
    assert found["auc"] == pytest.approx(
        reference.roc_auc_score(truth, probabilities, multi_class="ovr")
    )
    assert found["f1"] == pytest.approx(reference.f1_score(truth, called, average="macro"))
    others = [reference.recall_score(truth != k, called != k) for k in range(3)]
    assert found["specificity"] == pytest.approx(np.mean(others))
    assert found["youden"] == pytest.approx(found["sensitivity"] + np.mean(others) - 1)
    npv = [reference.precision_score(truth != k, called != k) for k in range(3)]
    assert found["npv"] == pytest.approx(np.mean(npv))
    brier = reference.brier_score_loss(truth, probabilities, scale_by_half=True)
    error = multiclass_calibration_error(torch.tensor(probabilities), torch.tensor(truth), 3, 10)
    assert (found["brier"], found["calibration_error"]) == pytest.approx(
        (brier, error.item()), abs=1e-5
    )


def test_auc_without_each_patient_equals_recomputing_it():
    rng = np.random.default_rng(2)
    scores, positive, patient = rng.integers(9, size=60), rng.random(60) < 0.5, np.arange(60) // 6
    expected = [
        reference.roc_auc_score(positive[patient != p], scores[patient != p]) for p in range(10)
    ]
    np.testing.assert_allclose(_one_against_rest(scores, positive, patient)[1], expected)


def test_independent_slices_get_the_exact_interval_and_copies_add_nothing():
    table = simulated(np.random.default_rng(3), 50, depth=1)
    exact = stats.binomtest(sum(table["label"] == table["predicted"]), 50).proportion_ci()
    for copies in (1, 10):
        figure = classification_metrics(pd.concat([table] * copies), BINARY)["accuracy"]
        assert (figure["low"], figure["high"]) == pytest.approx(tuple(exact), abs=0.005)


@pytest.mark.parametrize("patients", [20, 100])
def test_intervals_cover_the_truth(patients):
    rng = np.random.default_rng(patients)
    truth = {
        "accuracy": stats.norm.cdf(1),
        "sensitivity": stats.norm.cdf(1),
        "auc": stats.norm.cdf(2**0.5),
    }
    tables = (simulated(rng, patients) for _ in range(1000))  # fewer can pass at a true 90 %
    trials = [{n: e[n].metric() for n in truth} for e in (estimates(t, BINARY) for t in tables)]
    for name, value in truth.items():
        assert 0.92 <= np.mean([t[name]["low"] <= value <= t[name]["high"] for t in trials]) <= 0.99


def test_what_cannot_be_computed_says_why():
    table = simulated(np.random.default_rng(4), 10)
    figures = classification_metrics(table[table["label"] == "ill"], BINARY)
    assert figures["auc"] == {
        "value": None,
        "low": None,
        "high": None,
        "reason": "no slice of clear",
    }
    assert figures["specificity"]["value"] is None
    assert classification_metrics(table[table["patient"] < 2], BINARY)["auc"]["low"] is None


def scans_of(positives):
    """Five scans of each class, from each class's slice probabilities."""
    rows = [
        (f"{label}{n}", label, p) for label in BINARY for n in range(5) for p in positives[label]
    ]
    table = pd.DataFrame(rows, columns=["scan", "label", "p"])
    return slice_table(table, np.column_stack([1 - table["p"], table["p"]]), BINARY)


def test_the_scan_rule_follows_validation():
    assert choose_decision(scans_of({"clear": [0.2] * 8, "ill": [0.8] * 8}), BINARY) == Decision()
    focal = scans_of({"clear": [0.4] * 8, "ill": [0.1] * 7 + [0.9]})
    assert choose_decision(focal, BINARY) == Decision("top_quarter", 0.45)
    shifted = scans_of({"clear": [0.62] * 8, "ill": [0.9] * 8})
    assert choose_decision(shifted, BINARY) == Decision("mean", 0.65)
    scans = Decision("top_quarter", 0.45).scan_table(focal, BINARY)
    assert scans["p_ill"].tolist() == [0.4] * 5 + [0.5] * 5
    assert scans["predicted"].equals(scans["label"])


def test_the_fixed_specificity_comes_from_validation_alone():
    rng = np.random.default_rng(5)
    validation, test = simulated(rng, 40), simulated(rng, 40)
    (cut,) = cuts = choose_cuts(validation, BINARY, 0.9)
    rates, _, thresholds = reference.roc_curve(
        validation["label"] == "ill", validation["p_ill"], drop_intermediate=False
    )
    assert cut == thresholds[rates > 0.1][0]
    found, truth = at_cuts(test, BINARY, [cuts] * len(test)), test["label"] == "ill"
    flagged = test["p_ill"] > cut
    assert [figure["value"] for figure in found.values()] == pytest.approx(
        [reference.recall_score(truth, flagged), reference.recall_score(~truth, ~flagged)]
    )
    nine = validation.groupby("label").head(9)
    assert choose_cuts(nine, BINARY, 0.9) is None
    assert "too few" in at_cuts(test, BINARY, [None])["specificity_reached"]["reason"]


def test_each_fold_keeps_its_own_cuts():
    table = simulated(np.random.default_rng(6), 20)
    about = {"task": "classification", "classes": BINARY}
    folds = [
        Results(
            about | {"decision": {"slice_cuts": [cut]}}, part, Decision().scan_table(part, BINARY)
        )
        for cut, part in ((0.0, table[table["patient"] < 10]), (1.0, table[table["patient"] >= 10]))
    ]
    ill = table[table["label"] == "ill"]
    figure = Results.joined(folds).metrics["slice"]["sensitivity_at_fixed_specificity"]
    assert figure["value"] == pytest.approx((ill["patient"] < 10).mean())
