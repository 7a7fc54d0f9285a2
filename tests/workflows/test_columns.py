"""A table's own columns, from the cells that people type to the files that they send."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
import torch

import covnet
from covnet import CovnetError
from covnet.cli import main
from covnet.columns import categories
from tests.runs import QUICKEST, contents, metrics_of, own_data, write_images

PEOPLE = 48
PERSON = np.arange(PEOPLE)
ILL = PERSON % 2
SIGN = ILL ^ (PERSON % 5 == 0)
SEX = np.array(["F", "M"])[PERSON // 2 % 2]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("columns")
    for person in PERSON:
        write_images(root, int(person), [f"{person}.png"], diseased=bool(ILL[person]))
    return root


def table(root, path, rows=slice(None), **columns):
    paths, labels = [f"{root}/{n}.png" for n in PERSON], np.array(["normal", "covid"])[ILL]
    own = {"path": paths, "label": labels, "patient": [f"id{n}" for n in PERSON]}
    pd.DataFrame(own | columns)[rows].to_csv(path, index=False)
    return path


def inputs(*columns):
    return {"model": {"branches": {"hu": None, "clinical": {"columns": list(columns)}}}}


def fit(command, root, folder, *configs, **columns):
    folder.mkdir(exist_ok=True)
    data = own_data(root, labels=str(table(root, folder / "table.csv", **columns)), folds=3)
    settings = {"model.head.kind": "logistic", "run_dir": str(folder / "run")}
    return command(QUICKEST, data, *configs, settings)


def but(values, changes):
    return [changes.get(person, value) for person, value in enumerate(values)]


def sent(run):
    files = [run / "report.html", *contents(run / "paper")]
    subgroups = json.dumps(metrics_of(run)["by_subgroup"])
    return subgroups + "".join(path.read_text(encoding="utf-8") for path in files)


def cohort_table(run):
    return pd.read_csv(run / "paper/characteristics.csv", index_col=0, dtype=str)


def probabilities(run):
    return pd.read_csv(run / "scans.csv")["p_covid"]


@pytest.mark.parametrize(
    ("cells", "meant"),
    [
        ("- + ++ -- NA", "- + ++ -- ?"),
        ("\u2212 \u2013 \u30fc \uff0b", "- - - +"),
        ("- trace 1+ 2+", "- trace 1+ 2+"),
        ("x - NA", "x - ?"),
        ("A+ A- 0+ -", "a+ a- 0+ ?"),
        ("0 1 - NA", "0 1 ? ?"),
        ("yes Y no - NA n/a", "y y no ? ? ?"),
        ("NA EU AS -", "na eu as ?"),
        ("ex never current NA", "ex never current ?"),
        ("Non-smoker nonsmoker smoker 1-2 12", "non-smoker non-smoker smoker 1-2 12"),
    ],
)
def test_a_column_says_what_its_cells_mean(cells, meant):
    assert [value or "?" for value in categories(cells.split()).values()] == meant.split()


@pytest.mark.parametrize(
    ("typed", "plain"),
    [
        (["-", "+", "\u2212", "++"], ["none", "some", "none", "much"]),
        (["NA", "EU", "na", "AS"], ["west", "north", "west", "east"]),
        (["F", "M", "Female", "\u2014"], ["F", "M", "F", ""]),
        (["1", "2", "-", "4.5"], ["1", "2", "", "4.5"]),
    ],
)
def test_signs_codes_and_dashes_give_the_model_of_plain_words(typed, plain, root, tmp_path):
    kind = SIGN + 2 * (PERSON % 3 == 0)
    first, second = (
        fit(covnet.train, root, tmp_path / name, inputs("x"), x=np.array(words)[kind])
        for name, words in (("typed", typed), ("plain", plain))
    )
    assert probabilities(first).nunique() > 1
    np.testing.assert_allclose(probabilities(first), probabilities(second), atol=1e-4)
    assert not covnet.predict(first, tmp_path / "typed/table.csv").failures


@pytest.fixture(scope="module")
def model(root, tmp_path_factory):
    """The export of a cross-validation, in which one and three patients have rare values."""
    folder = tmp_path_factory.mktemp("model")
    sex = but(np.array(["F", "M"])[SIGN], {7: "Quill", 8: "Winter", 9: "Winter", 10: "Winter"})
    run = fit(covnet.crossval, root, folder, inputs("sex"), sex=sex)
    assert metrics_of(run)["counts"]["patients"] == PEOPLE
    covnet.save(covnet.load(run), folder / "model.ckpt")
    return folder / "model.ckpt"


def test_rare_values_stay_out_of_a_checkpoint(model):
    header = str(torch.load(model, weights_only=True)["covnet"]).lower()
    assert "'m'" in header
    assert "quill" not in header
    assert "winter" not in header


def test_many_scans_of_one_patient_do_not_make_a_value_common(root, tmp_path):
    own = dict.fromkeys(range(0, 12, 2), "Quill")
    split = np.array(["train", "train", "val", "test"])[np.where(PERSON < 12, 0, PERSON // 2 % 4)]
    columns = {"patient": but([f"id{n}" for n in PERSON], own), "sex": but(SEX, own)}
    run = fit(covnet.train, root, tmp_path, inputs("sex"), split=split, **columns)
    assert sorted(covnet.load(run).encoders[0].encodings["sex"]["categories"]) == ["f", "m"]


def test_predict_refuses_an_unseen_value_by_name_and_answers_the_rest(model, root, tmp_path):
    new = table(root, tmp_path / "new.csv", slice(5), sex=but(SEX, {1: "Herr", 3: "-", 4: ""}))
    found = covnet.predict(model, new)
    (failure,) = found.failures
    assert all(text in failure for text in ("1.png", "'Herr'", "'sex'", "'f', 'm'"))
    assert len(found.scans) == 4
    assert found.scans["p_covid"][2] == found.scans["p_covid"][3]
    signs = table(root, tmp_path / "signs.csv", slice(2), sex=np.array(["-", "+"])[ILL])
    assert len(covnet.predict(model, signs).failures) == 2


def test_evaluate_leaves_out_a_slip_and_refuses_another_spelling(model, root, tmp_path):
    def evaluate(sex, out=None):
        data = own_data(root, labels=str(table(root, tmp_path / "new.csv", sex=sex)))
        return covnet.evaluate(model, data, {"report": QUICKEST["report"]}, out=out)

    assert evaluate(but(SEX, {3: "Quill"}), tmp_path / "out")["counts"]["scans"] == PEOPLE - 1
    assert "No answer. It has a value that the model does not know,1," in sent(tmp_path / "out")
    assert "Quill" not in sent(tmp_path / "out")
    with pytest.raises(CovnetError, match=r"24 patient.*'Herr' in the column 'sex'"):
        evaluate(np.where(SEX == "M", "Herr", SEX))


def test_a_model_that_was_stored_without_spellings_answers_as_before(model, root, tmp_path):
    stored = torch.load(model, weights_only=True)
    for fold in stored["covnet"]["folds"]:
        del fold["encodings"]["clinical"]["sex"]["spellings"]
    torch.save(stored, tmp_path / "old.ckpt")
    new = table(root, tmp_path / "new.csv", slice(5), sex=["m", "F ", "NA", "-", ""] + [""] * 43)
    old, same = (
        covnet.predict(path, new).scans["p_covid"] for path in (tmp_path / "old.ckpt", model)
    )
    assert old.tolist() == same.tolist()
    assert old[0] != old[1]
    assert old[2] == old[3] == old[4]


def merged(root, folder, first, second):
    sets = {}
    for name, rows, columns in (("a", slice(24), first), ("b", slice(24, None), second)):
        (folder / name).mkdir()
        for person in PERSON[rows]:
            shutil.copy(root / f"{person}.png", folder / name)
        table(folder / name, folder / name / "labels.csv", rows, **columns)
        sets[name] = {"name": "folder", "root": str(folder / name)}
    settings = {"report.subgroups": ["sex", "age"], "run_dir": str(folder / "run")}
    return covnet.crossval(
        QUICKEST, {"data": {"name": "merged", "sets": sets, "folds": 2}}, settings
    )


@pytest.mark.parametrize("heading", ["Age", "Patient_age (years)"])
def test_merged_tables_share_their_columns_and_values(heading, root, tmp_path):
    words = np.array(["female", "Male"])[PERSON // 2 % 2]
    run = merged(root, tmp_path, {"age": PERSON, "sex": SEX}, {heading: PERSON, "Gender": words})
    sizes = {
        column: [own["patients"] for own in groups.values()]
        for column, groups in metrics_of(run)["by_subgroup"].items()
    }
    assert sizes == {"sex": [24, 24], "age": [16, 16, 16]}


def test_merged_columns_that_may_differ_are_refused(root, tmp_path):
    with pytest.raises(CovnetError, match=r"'age' in one table and 'Age \(months\)' in another"):
        merged(root, tmp_path, {"age": PERSON, "sex": SEX}, {"Age (months)": PERSON})


def test_tables_that_were_pasted_together_share_their_columns(root, tmp_path):
    ages, early = PERSON.astype(str), PERSON < 20
    columns = {"age": np.where(early, ages, "NA"), "Age": np.where(early, "", ages)}
    columns |= {"Site": SEX, "site": SEX[::-1]}
    run = fit(covnet.train, root, tmp_path, **columns)
    assert metrics_of(run)["columns"] == ["age", "Site", "site"]
    assert cohort_table(run).loc["age, mean (SD)", "all"] == "23.5 (14)"


@pytest.fixture(scope="module")
def study(root, tmp_path_factory):
    columns = {
        "sex": but(SEX, {2: ""}),
        "hiv": but(["neg"] * PEOPLE, dict.fromkeys([0, 1, 3, 5, 7], "pos")),
        "smoker": np.array(["yes", "no"])[PERSON // 24],
        "language": but(["Danish"] * PEOPLE, {3: "Faroese"}),
        "ward": but(np.array(["A", "C"])[PERSON // 24], dict.fromkeys([0, 1, 3, 5, 7, 9], "B")),
        "pack years": np.where(PERSON < 36, 0, PERSON),
    }
    report = {"report.subgroups": ["sex", "language", "ward", "pack years"]}
    return fit(covnet.crossval, root, tmp_path_factory.mktemp("study"), report, **columns)


def test_a_column_that_nobody_named_appears_only_without_small_cells(study):
    assert cohort_table(study).loc["smoker: yes"].tolist() == ["24 (50%)", *["12 (50%)"] * 2]
    assert "hiv" not in sent(study)
    assert "Faroese" not in sent(study)


def test_subgroups_hide_what_the_characteristics_hide(study):
    subgroups, rows = metrics_of(study)["by_subgroup"], cohort_table(study)
    assert list(subgroups["sex"]) == ["F", "M, other or missing"]
    assert [own["auc"]["value"] is None for own in subgroups["ward"].values()] == [
        False,
        True,
        True,
    ]
    for column in ("sex", "language", "ward"):
        for name, own in subgroups[column].items():
            total, normal, _ = rows.loc[f"{column}: {name}"]
            assert int(total.split()[0]) == own["patients"]
            assert (normal == "not shown") == (own["accuracy"]["value"] is None)
    women = pd.read_csv(study / "patients.csv").query("sex == 'F'")
    accuracy = (women["label"] == women["predicted"]).mean()
    assert subgroups["sex"]["F"]["accuracy"]["value"] == pytest.approx(accuracy)


def test_a_mostly_zero_column_has_two_subgroups(study):
    groups = metrics_of(study)["by_subgroup"]["pack years"]
    assert {name: own["patients"] for name, own in groups.items()} == {"0": 36, "20 or more": 12}


@pytest.mark.parametrize("command", ["evaluate", "resume"])
def test_small_cells_that_a_run_has_stored_are_not_shown_again(command, study, tmp_path):
    run = shutil.copytree(study, tmp_path / "run")
    for path in run.rglob("report.json"):
        stored = json.loads(path.read_text())
        del stored["small_cells_hidden"]
        stored["characteristics"].append(["hiv: pos", "5 (10%)", "1 (4%)", "4 (17%)"])
        path.write_text(json.dumps(stored))
    shutil.rmtree(run / "paper")
    (run / "metrics.json").unlink()
    if command == "evaluate":
        covnet.evaluate(run, out=(run := tmp_path / "out"))
    else:
        assert main(["crossval", "--resume", str(run)]) == 0
    assert cohort_table(run).loc["Patients"].tolist() == ["48", "24", "24"]
    assert "hiv" not in sent(run)


def test_a_patient_with_several_scans_is_counted_once_and_alike(root, tmp_path):
    columns = {
        "patient": [f"id{n // 3}" for n in PERSON],
        "label": np.array(list("aac" + "bbb" + "ccb"))[PERSON % 9],
        "sex": np.array(list("FMM" + "MFF" + "FMM"))[PERSON % 9],
    }
    run = fit(covnet.crossval, root, tmp_path, {"report.subgroups": ["sex"]}, **columns)
    rows = cohort_table(run)
    assert rows.loc["Patients"].tolist() == ["16", "6", "5", "5"]
    for name, own in metrics_of(run)["by_subgroup"]["sex"].items():
        assert int(rows.loc[f"sex: {name}", "all"].split()[0]) == own["patients"]


def test_a_radiomics_feature_may_separate_the_classes_and_no_other_column(root, tmp_path):
    values = 100 * ILL + PERSON
    fit(covnet.train, root, tmp_path / "image", inputs("stat_*"), stat_mean=values)
    with pytest.raises(CovnetError, match=r"(?s)gives the label away.*score_a.*score_b"):
        fit(
            covnet.train,
            root,
            tmp_path / "leak",
            inputs("score_*"),
            score_a=values,
            score_b=-values,
        )
