import numpy as np
import pandas as pd
import pytest
from scipy import special, stats
from sklearn import metrics as reference

from covnet.evaluation.decision import Decision, choose_decision, slice_table
from covnet.evaluation.metrics import _one_against_rest, classification_metrics
from covnet.evaluation.results import Results

BINARY = ["clear", "ill"]


def simulated(rng, patients, shift=1.0, depth=12):
    """Scores of unit variance, half of it shared by a patient's slices."""
    patient = np.repeat(np.arange(patients), rng.integers(1, 2 * depth, patients))
    truth = patient % 2
    noise = (rng.normal(size=patients)[patient] + rng.normal(size=len(patient))) / np.sqrt(2)
    positive = special.expit(noise + shift * (2 * truth - 1))
    rows = pd.DataFrame({"patient": patient, "scan": patient, "label": np.array(BINARY)[truth]})
    return slice_table(rows, np.column_stack([1 - positive, positive]), BINARY)


def values(table, classes):
    return {
        name: figure["value"] for name, figure in classification_metrics(table, classes).items()
    }


def test_binary_figures_equal_scikit_learns():
    table = simulated(np.random.default_rng(0), 30).round(1)  # rounding makes ties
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


def test_auc_without_each_patient_equals_recomputing_it():
    rng = np.random.default_rng(2)
    scores, positive, patient = rng.integers(9, size=60), rng.random(60) < 0.5, np.arange(60) // 6
    expected = [
        reference.roc_auc_score(positive[patient != p], scores[patient != p]) for p in range(10)
    ]
    np.testing.assert_allclose(_one_against_rest(scores, positive, patient)[1], expected)


def test_independent_slices_get_wilsons_interval_and_copies_add_nothing():
    table = simulated(np.random.default_rng(3), 50, depth=1)
    wilson = stats.binomtest(sum(table["label"] == table["predicted"]), 50).proportion_ci(
        method="wilson"
    )
    for copies in (1, 10):
        figure = classification_metrics(pd.concat([table] * copies), BINARY)["accuracy"]
        assert (figure["low"], figure["high"]) == pytest.approx(tuple(wilson), abs=0.005)


@pytest.mark.parametrize("patients", [20, 100])
def test_intervals_cover_the_truth(patients):
    rng = np.random.default_rng(patients)
    truth = {
        "accuracy": stats.norm.cdf(1),
        "sensitivity": stats.norm.cdf(1),
        "auc": stats.norm.cdf(2**0.5),
    }
    trials = [classification_metrics(simulated(rng, patients), BINARY) for _ in range(300)]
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


def test_names_stay_text_in_the_report(tmp_path):
    classes = ["a & $b", "<script>alert(1)</script> $\\x$"]
    rows = pd.DataFrame({"patient": range(8), "scan": range(8), "label": classes * 4})
    slices = slice_table(rows, np.tile([[0.8, 0.2], [0.3, 0.7]], (4, 1)), classes)
    about = {
        "task": "classification",
        "dataset": "x",
        "protocol": "published",
        "patients": "inferred",
    }
    about |= {"classes": classes, "positive": classes[1]}
    Results(about, slices, Decision().scan_table(slices, classes)).write(tmp_path)
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "<script" not in page
    assert all(text in page for text in ("&lt;script&gt;", "split is by slice", "inferred", "<svg"))
