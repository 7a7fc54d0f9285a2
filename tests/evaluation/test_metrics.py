import numpy as np
import pandas as pd
import pytest
import torch
from scipy import special, stats
from sklearn import metrics as reference
from sklearn.linear_model import LogisticRegression
from torchmetrics.functional.classification import (
    binary_calibration_error,
    multiclass_calibration_error,
)

from covnet.evaluation.classification import classification_metrics, measure, validation_metrics
from covnet.evaluation.predictions import Predictions
from covnet.evaluation.report.curves import charts
from covnet.evaluation.results import Results
from covnet.evaluation.summary import conclusion, metric_text
from covnet.inference.decision import Decision
from covnet.inference.table import slice_table
from covnet.training.deciding import choose_cuts, choose_rule
from tests.evaluation.simulation import (
    BINARY,
    cross_validated_noise,
    delong_width,
    scored,
    simulated,
)


def values(table, classes):
    metrics = classification_metrics(table, classes)
    return {name: metric["value"] for name, metric in metrics.items()}


def only(names, table, classes=BINARY):
    return measure(Predictions(table, classes), names)


def at_cuts(table, classes, cuts):
    names = ["sensitivity_at_fixed_specificity", "specificity_reached"]
    return measure(Predictions(table, classes, cuts), names)


def test_binary_figures_equal_scikit_learns():
    table = simulated(np.random.default_rng(0), 30)
    tied = (table["p_ill"] * 20).astype(int) / 20 + 0.025
    table = table.assign(p_ill=tied, p_clear=1 - tied)
    truth, called = table["label"] == "ill", table["predicted"] == "ill"
    measured, logits = values(table, BINARY), special.logit(tied.to_numpy())
    shifted = special.expit(logits + measured.pop("calibration_intercept"))
    assert shifted.mean() == pytest.approx(truth.mean())
    recalibration = LogisticRegression(C=1e12, tol=1e-10).fit(logits[:, None], truth)
    assert validation_metrics(table, BINARY).items() <= measured.items()
    assert measured == pytest.approx(
        {
            "calibration_slope": pytest.approx(recalibration.coef_.item(), abs=1e-4),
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
    brier = reference.brier_score_loss(truth, probabilities)
    error = multiclass_calibration_error(torch.tensor(probabilities), torch.tensor(truth), 3, 10)
    assert (found["brier"], found["calibration_error"]) == pytest.approx(
        (brier, error.item()), abs=1e-5
    )


def folded(rng):
    """Three folds with scales of their own, tied scores, and patients with both labels."""
    fold = np.arange(90) // 30
    ill = rng.random(90) < np.array([0.2, 0.5, 0.8])[fold]
    p = (rng.integers(5, size=90) + ill + 6 * (2 - fold)) / 20
    rows = pd.DataFrame({"patient": np.arange(90) // 4, "label": np.array(BINARY)[1 * ill]})
    return slice_table(rows.assign(fold=fold), np.column_stack([1 - p, p]), BINARY)


def auc_within_folds(table):
    folds = [(own["label"] == "ill", own["p_ill"]) for _, own in table.groupby("fold")]
    areas = [reference.roc_auc_score(*fold) for fold in folds]
    return np.average(areas, weights=[ill.sum() * (~ill).sum() for ill, _ in folds])


def test_the_auc_ranks_within_folds():
    table = folded(np.random.default_rng(2))
    area = only(["auc"], table.sample(frac=1, random_state=0))["auc"]["value"]
    assert reference.roc_auc_score(table["label"], table["p_ill"]) < 0.5 < area
    assert area == pytest.approx(auc_within_folds(table))


def test_the_curves_match_the_auc():
    table = folded(np.random.default_rng(2))
    assert reference.auc(*charts(table, BINARY)["roc"].lines["ill"]) == pytest.approx(
        auc_within_folds(table), abs=1e-6
    )
    for one in (simulated(np.random.default_rng(0), 40, depth=1), table):
        recall, precision = charts(one, BINARY)["precision_recall"].lines["ill"]
        ill = (one["label"] == "ill").to_numpy()
        called = (one["p_ill"].to_numpy() >= risk for risk in one["p_ill"])
        points = {(round(c[ill].mean(), 5), round(ill[c].mean(), 5)) for c in called} | {(0, 1)}
        assert set(zip(recall.round(5), precision.round(5), strict=True)) <= points
        assert (recall[0], recall[-1]) == (0, 1)


def test_folds_of_one_class_have_no_auc():
    table = simulated(np.random.default_rng(0), 20)
    found = classification_metrics(table.assign(fold=table["patient"] % 2), BINARY)
    assert found["auc"]["reason"] == "no fold has two classes to rank"


def test_independent_slices_get_the_exact_interval_and_copies_add_nothing():
    table = simulated(np.random.default_rng(3), 50, depth=1)
    exact = stats.binomtest(sum(table["label"] == table["predicted"]), 50).proportion_ci()
    for copies in (1, 10):
        figure = classification_metrics(pd.concat([table] * copies), BINARY)["accuracy"]
        assert (figure["low"], figure["high"]) == pytest.approx(tuple(exact), abs=1e-5)


@pytest.mark.parametrize(
    ("ill", "ratio", "depth"), [(10, 1, 12), (50, 1, 12), (5, 5, 12), (10, 20, 1)]
)
def test_intervals_cover_the_truth(ill, ratio, depth):
    rng = np.random.default_rng([ill, ratio])
    truth = dict.fromkeys(("accuracy", "sensitivity", "balanced_accuracy"), stats.norm.cdf(1))
    truth["auc"] = stats.norm.cdf(2**0.5)
    tables = [simulated(rng, ill * (ratio + 1), depth=depth, ratio=ratio) for _ in range(500)]
    trials = [only(truth, table) for table in tables]
    for name, value in truth.items():
        values, lows, highs = ([t[name][key] for t in trials] for key in ("value", "low", "high"))
        assert np.mean((np.array(lows) <= value) & (value <= np.array(highs))) >= 0.93
        # An interval that always holds the truth would say nothing.
        assert np.mean(highs) - np.mean(lows) < (1.4 if ill == 50 else 2.4) * 4 * np.std(values)


@pytest.mark.parametrize(("ratio", "depth"), [(1, 1), (1, 12), (5, 1)])
def test_the_aucs_interval_is_close_to_delongs(ratio, depth):
    rng = np.random.default_rng(ratio)
    tables = [simulated(rng, 20 * (ratio + 1), depth=depth, ratio=ratio) for _ in range(60)]
    widths = [(m := only(["auc"], t)["auc"])["high"] - m["low"] for t in tables]
    assert 1 < np.mean(widths) / np.mean(list(map(delong_width, tables))) < 1.4


def test_five_ill_patients_who_are_all_found_prove_little():
    table = simulated(np.random.default_rng(0), 200, shift=9, depth=1, ratio=39)
    found = classification_metrics(table, BINARY)
    assert found["sensitivity"]["low"] == pytest.approx(0.025 ** (1 / 5), abs=1e-5)
    # A model that takes the other ill patients for healthy ones.
    assert found["balanced_accuracy"]["low"] <= (1 + 0.025 ** (1 / 5)) / 2
    assert found["auc"]["low"] < 0.81
    assert charts(table, BINARY)["roc"].bands["ill"][1][50] < 0.6


def test_a_rare_class_among_three_widens_the_means():
    rng, classes, hits = np.random.default_rng(0), list("abc"), []
    truth = np.repeat([0, 1, 2], [60, 60, 5])

    def table(truth):
        logits = rng.normal(size=(len(truth), 3)) + 2 * np.eye(3)[truth]
        rows = pd.DataFrame({"patient": range(len(truth)), "label": np.array(classes)[truth]})
        return slice_table(rows, special.softmax(logits, 1), classes)

    names = ["auc", "accuracy", "balanced_accuracy", "specificity", "ppv", "npv", "f1", "youden"]
    true = only(names, table(np.tile(truth, 400)), classes)
    for found in (only(names, table(truth), classes) for _ in range(200)):
        hits.append([found[n]["low"] <= true[n]["value"] <= found[n]["high"] for n in names])
    assert np.mean(hits, 0).min() >= 0.93


def test_cross_validations_of_noise_rarely_exclude_chance():
    rng = np.random.default_rng(0)
    intervals = [only(["auc"], cross_validated_noise(rng, 40, 1, 1))["auc"] for _ in range(80)]
    assert np.mean([m["low"] <= 0.5 <= m["high"] for m in intervals]) >= 0.9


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
    assert choose_rule(scans_of({"clear": [0.2] * 8, "ill": [0.8] * 8}), BINARY) == Decision()
    focal = scans_of({"clear": [0.4] * 8, "ill": [0.1] * 7 + [0.9]})
    assert choose_rule(focal, BINARY) == Decision("top_quarter", 0.45)
    shifted = scans_of({"clear": [0.62] * 8, "ill": [0.9] * 8})
    assert choose_rule(shifted, BINARY) == Decision("mean", 0.65)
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
        Results(about | {"decision": Decision(slice_cuts=(cut,)).stored()}, part)
        for cut, part in ((0.0, table[table["patient"] < 10]), (1.0, table[table["patient"] >= 10]))
    ]
    ill = table[table["label"] == "ill"]
    figure = Results.joined(folds).metrics["slice"]["sensitivity_at_fixed_specificity"]
    assert figure["value"] == pytest.approx((ill["patient"] < 10).mean())


def by_hospital(tables):
    """The results of leaving out each of some hospitals, with a column of wards."""
    about = {
        "task": "classification",
        "classes": BINARY,
        "protocol": "patient",
        "patients": "given",
        "decision": Decision().stored(),
        "group_column": "hospital",
        "columns": ["ward"],
        "subgroups": ["ward"],
    }
    folds = []
    for name, table in tables.items():
        ids = name + table["patient"].astype(str)
        wards = np.where(table["patient"] % 4 < 2, "east", "west")
        folds.append(
            Results(about | {"group": name}, table.assign(patient=ids, scan=ids, ward=wards))
        )
    return Results.joined(folds)


def test_the_conclusion_names_the_worst_hospital_and_a_subgroup_ranks_all_its_pairs():
    rng = np.random.default_rng(0)
    tables = {name: simulated(rng, 40, depth=1) for name in ("North", "South", "West")}
    tables["South"] = scored(
        tables["South"], special.logit(tables["South"]["p_ill"].to_numpy()) + 2
    )
    results = by_hospital(tables)
    specificity = metric_text(results.metrics["folds"][1]["patient"]["specificity"])
    worst = conclusion(results.public).partition("It did worst on the hospital ")[2]
    assert worst.startswith("South")
    assert f"specificity {specificity}" in worst
    for ward, rows in results.slices.groupby("ward"):
        assert results.metrics["by_subgroup"]["ward"][ward]["auc"]["value"] == pytest.approx(
            reference.roc_auc_score(rows["label"] == "ill", rows["p_ill"])
        )
