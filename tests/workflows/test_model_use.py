"""What the report says that a model uses, on cohorts with a planted feature."""

import html

import numpy as np
import pandas as pd
import pytest
from scipy.special import logit
from sklearn.linear_model import LogisticRegression

import covnet
from covnet.evaluation.model_use import feature_names, feature_weights
from covnet.evaluation.report.features import in_words
from covnet.evaluation.results import Results
from covnet.models.branch import Branch
from covnet.models.specs import BranchSpec
from tests.cohorts import MARKER, write_cohort
from tests.runs import own_data

BRANCHES = {
    "marker": {"columns": ["noise", "marker", "sex"]},
    "lab": {"columns": ["crp"], "weight": 0.5},
}


def cohort(folder, classes):
    """The marker is low in the last class. It has far smaller numbers than the noise."""
    rng, label = np.random.default_rng(0), np.arange(72) % len(classes)
    rows = {
        "patient": [f"MRN{7000 + n}" for n in range(72)],
        "label": np.array(classes)[label],
        "marker": 0.01 * rng.normal(-2.0 * (label == len(classes) - 1)),
        "noise": 100 * rng.normal(size=72),
        "crp": rng.normal(size=72),
        "sex": rng.choice(["F", "M"], 72),
    }
    return write_cohort(folder, rows)


@pytest.mark.parametrize(
    ("head", "classes"),
    [
        ("logistic", ["normal", "covid"]),
        ("linear_svm", ["normal", "covid"]),
        ("logistic", ["a", "b", "covid"]),
    ],
)
def test_a_planted_feature_comes_first(head, classes, tmp_path):
    data = own_data(cohort(tmp_path / "in", classes), folds=3)
    model = {"model": {"branches": BRANCHES, "head": {"kind": head}}, "run_dir": tmp_path / "run"}
    run = covnet.crossval(MARKER, data, overrides=model)
    table = pd.read_csv(run / "paper/features.csv")
    assert sorted(table["feature"]) == ["crp", "marker", "noise", "sex = f", "sex = m"]
    first = table.iloc[0]
    assert (first["feature"], first["class"], first["sign_agreement"]) == ("marker", "covid", 1)
    assert first["weight"] < -first["sd"] < 0
    page = html.unescape((run / "report.html").read_text(encoding="utf-8"))
    assert "The model leans to covid with less of “marker”" in page
    for use in Results.read(run).uses:
        assert use["shares"]["marker"] > use["shares"]["lab"]
        assert list(use["branch_factors"]) == list(BRANCHES) * (head == "logistic")


def test_weights_and_shares_equal_those_of_scikit_learn_on_standardised_columns(tmp_path):
    root = cohort(tmp_path / "in", ["normal", "covid"])
    model = {"model.branches.lab.columns": ["crp"], "model.head.l2": 0.01}
    run = covnet.train(MARKER, own_data(root), model, overrides={"run_dir": tmp_path / "run"})
    rows = pd.read_csv(root / "labels.csv").merge(pd.read_csv(run / "split.csv"))
    train, test = (rows[rows["part"] == part][["marker", "crp"]] for part in ("train", "test"))
    mean, deviation = train.mean(), train.std(ddof=0)
    reference = LogisticRegression(C=1 / (0.01 * len(train)), class_weight="balanced", tol=1e-8)
    reference.fit((train - mean) / deviation, rows["label"][train.index] == "covid")
    (use,) = Results.read(run).uses
    weights = [use["features"][name]["weights"][0] for name in train]
    np.testing.assert_allclose(
        weights[1] / weights[0], np.divide(*reference.coef_[0][::-1]), atol=2e-3
    )
    risks = pd.read_csv(run / "predictions.csv").set_index("path")["p_covid"][
        rows["path"][test.index]
    ]
    assert np.ptp(logit(risks.to_numpy()) - (test / deviation) @ weights) < 0.01
    effects = ((test - mean) / deviation * reference.coef_[0]).abs().mean()
    np.testing.assert_allclose(list(use["shares"].values()), effects / effects.sum(), atol=2e-3)
    assert use["penalty"] == pytest.approx(0.01)


def test_a_head_that_is_not_linear_has_shares_and_no_weights(trained):
    (use,) = Results.read(trained).uses
    assert sum(use["shares"].values()) == pytest.approx(1, abs=1e-3)
    assert "What the model uses" in (trained / "report.html").read_text(encoding="utf-8")
    assert not (trained / "paper/features.csv").exists()


def test_the_sentences_name_the_lungs_and_each_meaning_of_texture_once():
    named = feature_names("texture", Branch("texture", BranchSpec(), 64))
    steep = {f"texture_{size}_border_level0": 2.0 for size in (224, 112, 56)}
    steep["texture_56_grey4"] = -1.0
    features = {
        name: {"branch": "texture", "meaning": meaning, "weights": [steep.get(name, 0.0)]}
        for name, meaning in named
    }
    assert in_words(feature_weights([{"features": features}], ["normal", "ill"])) == [
        "The model leans to ill with more of “unusually dark pixels on the outline of the lungs”; "
        "less of “very dark grey pixels (grey level 16 to 24 of 255)”."
    ]
