"""A clinical study from one spreadsheet."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.stats import norm
from sklearn.metrics import cohen_kappa_score, recall_score, roc_auc_score

import covnet
from covnet import CovnetError
from covnet.cli import main
from covnet.descriptors import hu_moments
from covnet.evaluation.levels import patient_table
from covnet.evaluation.report.curves import charts, decision_curve
from covnet.imaging import Canvas
from covnet.inference.decision import Decision
from covnet.models.fitted.logistic import Logistic
from tests.runs import QUICKEST, TINY, contents, metrics_of, own_data, write_images

PEOPLE = 40
CLINICAL = {"model.branches.clinical.columns": ["age", "sex"], "model.head.kind": "logistic"}


def table_of():
    rng, person = np.random.default_rng(0), np.arange(PEOPLE)
    ill = person % 2
    return pd.DataFrame(
        {
            "Ordner": [f"Winterbottom{n}" for n in person],
            "Diagnosis": np.array(["normal", "covid"])[ill],
            "Grade": np.array(["none", "mild", "severe"])[person % 3],
            "Patient Age": [f"{age:03}Y" for age in rng.integers(20, 60, PEOPLE) + 25 * ill],
            "=Sex": np.array(["F", "M", "f", "NA"])[person // 2 % 4],
            "PCR": np.array(["", "positive"])[ill],
            "Notes": [f"Seen by Dr Quill{n}" for n in person],
            "split": np.array(["train"] * 4 + ["train", "train", "val", "val"] + ["test"] * 4)[
                person % 12
            ],
        }
    )


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("study")
    for person in range(PEOPLE):
        write_images(
            root / f"Winterbottom{person}", person, ["0.png", "1.png"], diseased=person % 2
        )
    return root


def train(root, folder, table=None, *configs, **data):
    folder.mkdir(exist_ok=True)
    (table_of() if table is None else table).to_csv(folder / "table.csv", index=False)
    overlay = own_data(root, labels=str(folder / "table.csv"), columns={"path": "Ordner"}, **data)
    return covnet.train(QUICKEST, overlay, *configs, overrides={"run_dir": folder / "run"})


@pytest.fixture(scope="module")
def run(root, tmp_path_factory):
    table = pd.concat([table_of(), table_of()[:2].assign(Ordner=["gone", "lost"])])
    report = {"report": {"subgroups": ["sex", "age"], "audit": True, "errors": 1}}
    return train(root, tmp_path_factory.mktemp("run"), table, CLINICAL, report, skip_missing=True)


def test_patients_and_classes_agree_with_scikit_learn(run):
    metrics, table = metrics_of(run), pd.read_csv(run / "patients.csv", keep_default_na=False)
    assert len(table) == metrics["counts"]["patients"] == 12
    assert metrics["patient"]["auc"]["value"] == pytest.approx(
        roc_auc_score(table["label"] == "covid", table["margin"])
    )
    for name, own in metrics["by_class"]["patient"].items():
        truth, called = table["label"] == name, table["predicted"] == name
        assert own["sensitivity"]["value"] == pytest.approx(recall_score(truth, called))
        assert own["specificity"]["value"] == pytest.approx(recall_score(~truth, ~called))
    # Six women, three men and three without a value: no class has five of either sex.
    groups = metrics["by_subgroup"]["=Sex"]
    assert {name: own["patients"] for name, own in groups.items()} == {
        "F": 6,
        "other or missing": 6,
    }
    assert groups["F"]["accuracy"]["reason"] == "it could reveal fewer than 5 patients"
    assert sum(own["patients"] for own in metrics["by_subgroup"]["Patient Age"].values()) == 12
    assert covnet.evaluate(run)["by_subgroup"] == metrics["by_subgroup"]


def test_a_paper_gets_aggregates_and_nothing_of_a_patient(run):
    flow = pd.read_csv(run / "paper/flow.csv", index_col=0).iloc[:, 0]
    assert flow[["Listed", "Excluded. The table's row has no scan", "Included"]].tolist() == [
        82,
        2,
        80,
    ]
    cohort = pd.read_csv(run / "paper/characteristics.csv", index_col=0)
    ages = table_of()["Patient Age"].str[:3].astype(int)[1::2]
    assert cohort.loc["Patient Age, mean (SD)", "covid"] == f"{ages.mean():.3g} ({ages.std():.3g})"
    assert cohort.loc["'=Sex: F", "all"] == "20 (50%)"
    shared = b"".join(contents(run / "paper").values()) + (run / "report.html").read_bytes()
    assert not any(text in shared for text in (b"Winterbottom", b"Quill", b"table.csv"))
    methods = (run / "paper/methods.txt").read_text(encoding="utf-8")
    assert all(word in methods for word in ("held grey levels", "torch 2", "Newcombe"))
    assert not any(word in methods for word in ("Hounsfield", "volume"))
    assert metrics_of(run)["features"]["clinical"] == 3  # the age, and two sexes
    findings = json.loads((run / "report.json").read_text())["findings"]
    flags = {finding["check"]: finding["flagged"] for finding in findings}
    assert (flags["The label from Patient Age alone"], flags["The label from =Sex alone"]) == (
        True,
        False,
    )


@pytest.mark.parametrize("head", ["logistic", "fc"])
def test_the_test_sets_clinical_values_have_no_say_in_the_model(head, root, tmp_path):
    changed = table_of()
    changed.loc[changed["split"] == "test", ["Patient Age", "=Sex"]] = ["999", "other"]
    runs = [
        train(root, tmp_path / name, table, CLINICAL, {"model.head.kind": head})
        for name, table in (("a", None), ("b", changed))
    ]
    first, second = (torch.load(run / "best.ckpt", weights_only=True) for run in runs)
    torch.testing.assert_close(first["state_dict"], second["state_dict"], rtol=0, atol=0)
    assert first["covnet"] == second["covnet"]
    assert metrics_of(runs[0])["slice"] != metrics_of(runs[1])["slice"]


def test_predict_takes_a_table_and_refuses_a_missing_column(run, root, tmp_path):
    table = table_of().query("split == 'test'").rename(columns={"Ordner": "path"})
    table[["path", "Patient Age", "=Sex"]].to_csv(tmp_path / "new.csv", index=False)
    found = covnet.predict(run, root, tmp_path / "new.csv", folder_scans=True, precision="32")
    expected = pd.read_csv(run / "scans.csv")["p_covid"]
    np.testing.assert_allclose(found.scans["p_covid"], expected, atol=1e-4)
    assert len(found.failures) == 2 * (PEOPLE - 12)
    table[["path", "=Sex"]].assign(path=f"{root}/" + table["path"]).to_csv(tmp_path / "new.csv")
    with pytest.raises(CovnetError, match="no column 'age'"):
        covnet.predict(run, tmp_path / "new.csv")
    with pytest.raises(CovnetError, match="the columns age, sex"):
        covnet.predict(run, root)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model.branches.clinical.columns": ["Grad"]}, "Did you mean Grade"),
        ({"model.branches.clinical.columns": ["PCR"]}, "gives the label away"),
        ({"model.branches.clinical.columns": ["Notes"]}, "different values"),
        ({"report.subgroups": ["Notes"]}, "40 different values"),
        (
            {"report.subgroups": ["age"]},
            "row 11: the column 'Patient Age' holds numbers, and 'old'",
        ),
        ({"data.target": "Grde"}, "Did you mean Grade"),
        (
            {"data.target": "Grade", "data.order": ["none", "mild"]},
            "the data has mild, none, severe",
        ),
    ],
)
def test_bad_columns_are_refused_before_training(settings, message, root, tmp_path):
    table = table_of()
    table.loc[9, "Patient Age"] = "old"
    with pytest.raises(CovnetError, match=message):
        train(root, tmp_path, table, settings)
    assert not (tmp_path / "run").exists()


def test_any_column_is_a_target_of_ordered_classes(root, tmp_path):
    order = ["none", "mild", "severe"]
    run = train(root, tmp_path, table_of().drop(columns="split"), target="grade", order=order)
    metrics, table = metrics_of(run), pd.read_csv(run / "patients.csv")
    truth, called = (table[column].map(order.index) for column in ("label", "predicted"))
    assert metrics["classes"] == order
    kappa = cohen_kappa_score(truth, called, weights="quadratic")
    assert metrics["patient"]["weighted_kappa"]["value"] == pytest.approx(kappa)
    assert metrics["patient"]["grade_error"]["value"] == pytest.approx(
        (truth - called).abs().mean()
    )
    assert covnet.evaluate(run)["patient"] == metrics["patient"]


@pytest.mark.parametrize(("ordered", "label"), [(True, "c"), (False, "a")])
def test_the_rule_for_a_patient_with_several_labels(ordered, label):
    probabilities = {"p_a": [0.6, 0.5, 0.1], "p_b": [0.4, 0.4, 0.7], "p_c": [0.0, 0.1, 0.2]}
    scans = pd.DataFrame({"scan": list("xyz"), "patient": "p", "label": list("aac"), "slices": 2})
    (row,) = patient_table(
        scans.assign(**probabilities), list("abc"), [Decision()], ordered=ordered
    ).to_dict("records")
    assert (row["label"], row["predicted"], row["scans"], row["slices"]) == (label, "b", 3, 6)


def test_net_benefit_and_the_roc_band():
    rng = np.random.default_rng(0)
    ill = rng.random(400) < 0.3
    p = 1 / (1 + np.exp(-rng.normal(2 * ill - 1)))
    table = pd.DataFrame({"patient": range(400), "label": np.where(ill, "b", "a"), "p_b": p})
    table = table.assign(p_a=1 - p, predicted=np.where(p > 0.5, "b", "a"))
    thresholds, benefit = decision_curve(table, ["a", "b"]).lines["b"]
    assert thresholds[19] == pytest.approx(0.2)
    assert benefit[19] == pytest.approx(((p >= 0.2) & ill).mean() - ((p >= 0.2) & ~ill).mean() / 4)
    alarms, low, high = charts(table, ["a", "b"])["roc"].bands["b"]
    truth = norm.cdf(2 + norm.ppf(alarms[5:50]))
    assert ((low[5:50] <= truth) & (truth <= high[5:50])).mean() > 0.8
    assert (high - low)[5:50].max() < 0.35


@pytest.mark.parametrize("workflow", [covnet.train, covnet.crossval])
def test_runs_are_chosen_between_without_the_test_set(workflow, tmp_path):
    data = {"data": TINY["data"] | {"people": 40, "depth": 1, "folds": 2}, "test": False}
    runs = [
        workflow(QUICKEST, data, {"model.head.kind": kind, "run_dir": str(tmp_path / kind)})
        for kind in ("knn", "svm")
    ]
    assert not list(tmp_path.glob("*/metrics.json")) + list(tmp_path.glob("*/fold-*/metrics.json"))
    aucs = [metrics_of(run / "validation")["patient"]["auc"]["value"] for run in runs]
    (difference,) = covnet.compare(*runs, metrics=["auc"])["difference"]
    assert difference == pytest.approx(aucs[1] - aucs[0])


def test_features_are_named_with_or_without_a_run(root, trained, tmp_path):
    scan, out = root / "Winterbottom0", tmp_path / "features.csv"
    recipe = ["--config", "demo.yaml", "--model.backbone=null", "--model.branches.lesion_map={}"]
    assert main(["features", *recipe, str(scan), f"--out={out}"]) == 0
    table = pd.read_csv(out)
    slices = Canvas(80)(torch.cat([covnet.read_scan(path).slices for path in table["path"]]))
    np.testing.assert_allclose(table.filter(like="hu_"), hu_moments(slices, log=True), rtol=1e-5)
    assert {"lbp_59", "lesion_map_amount"} <= set(table)
    assert covnet.features(trained, scan).slices.shape == (2, 2 + 96 + 7)
    with pytest.raises(CovnetError, match="random weights"):
        covnet.features(None, scan, configs=["demo.yaml"])


@pytest.mark.parametrize(("hospitals", "groups"), [(4, 3), (2, 6)])
def test_the_penalty_is_chosen_across_hospitals(hospitals, groups, tmp_path, monkeypatch):
    rows, seen = [], []
    for person in range(16):
        write_images(tmp_path / f"in/p{person}", person, ["0.png"])
        rows.append((f"p{person}", ("covid", "normal")[person % 2], person // 2 % hospitals))
    pd.DataFrame(rows, columns=["path", "label", "site"]).to_csv(tmp_path / "in/labels.csv")
    chosen = 0.1, np.ones(7, np.float32)  # a penalty, and a factor for each of Hu's moments
    monkeypatch.setattr(Logistic, "_choose", lambda *call: seen.append(set(call[-1])) or chosen)
    settings = {"model.head.kind": "logistic", "run_dir": str(tmp_path / "run")}
    covnet.train(QUICKEST, own_data(tmp_path / "in", group="site"), settings)
    assert len(seen[0]) == groups
