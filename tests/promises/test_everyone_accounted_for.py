"""Each output says who was tested, held out and left without an answer, by class.

One cohort has every way of not being tested. Each command runs on it, and each of its outputs
must give the numbers that were planted.
"""

import html
import shutil

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import covnet
from covnet.evaluation.summary import comparison_summary, summary
from tests.cohorts import MARKER, crossval, write_cohort
from tests.runs import QUICKEST, metrics_of, own_data, phantom_hu
from tests.scans import write_nifti

PATIENTS, OWN_TEST_SET = 40, range(32, 40)
UNREADABLE = (1, 3, 4)  # two ill patients and a healthy one, with two images each
NO_ANSWER = (
    "no answer for 3 patients (normal: 1, covid: 2) of the 40 patients (normal: 20, covid: 20)"
)
HELD_OUT = "held-out test set of 8 patients (normal: 4, covid: 4)"
SEEN = "29 patients (normal: 15, covid: 14) that the model was trained on"
OTHER = {"model.branches.marker.columns": ["marker", "age"]}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    rng = np.random.default_rng(0)
    patients = [
        {
            "patient": f"MRN{7000 + n}",
            "label": ("normal", "covid")[n % 2],
            "part": "test" if n in OWN_TEST_SET else "train",
            "marker": round(rng.normal(n % 2), 2),
            "age": rng.integers(30, 90),
        }
        for n in range(PATIENTS)
    ]
    root = write_cohort(tmp_path_factory.mktemp("in"), [row for row in patients for _ in range(2)])
    for row in (2 * n + image for n in UNREADABLE for image in range(2)):
        Image.fromarray(rng.integers(256, size=(64, 64), dtype="u1")).save(root / f"{row}.png")
    for row in (row for row in range(2 * PATIENTS) if row // 2 % 2):
        # The ill patients' scanner has another image size, which the audit must find.
        Image.open(root / f"{row}.png").resize((72, 72)).save(root / f"{row}.png")
    return own_data(root, folds=2)


@pytest.fixture(scope="module")
def folders(data, tmp_path_factory):
    """The results of each command."""
    out = tmp_path_factory.mktemp("out")

    def into(name):
        return {"run_dir": out / name}

    covnet.train(MARKER, data, overrides=into("train"))
    covnet.train(MARKER, data, {"test": False}, overrides=into("untested"))
    audited = into("ablate") | {"report.audit": True}
    covnet.ablate(MARKER, data, overrides=audited, variants={"a": None, "b": OTHER})
    covnet.evaluate(out / "train", out=out / "evaluate")
    covnet.evaluate(out / "untested", out=out / "evaluate untested")
    covnet.evaluate(out / "train", data, out=out / "evaluate other data")
    covnet.evaluate(out / "ablate/repeat-0/0-a", out=out / "evaluate crossval")
    covnet.evaluate(out / "ablate", out=out / "evaluate ablation")
    covnet.evaluate(
        out / "ablate",
        data,
        overrides={"report.audit": False},
        out=out / "evaluate ablation on other data",
    )
    return {path.name: path for path in out.iterdir()} | {
        "crossval": out / "ablate/repeat-0/1-b",
        "untested": out / "untested/validation",
    }


# What each command's outputs must say, and the patients of each class that it scores.
RUNS = {
    "train": ([NO_ANSWER], [4, 4]),
    "untested": ([NO_ANSWER, HELD_OUT], [2, 2]),
    "crossval": ([NO_ANSWER, HELD_OUT], [15, 14]),
    "evaluate": ([NO_ANSWER], [4, 4]),
    "evaluate untested": ([NO_ANSWER], [4, 4]),
    "evaluate crossval": ([NO_ANSWER, HELD_OUT], [15, 14]),
    "evaluate other data": ([NO_ANSWER, SEEN], [4, 4]),
}
ABLATIONS = {
    "ablate": ([NO_ANSWER, HELD_OUT], [15, 14]),
    "evaluate ablation": ([NO_ANSWER], [4, 4]),
    "evaluate ablation on other data": ([NO_ANSWER, SEEN], [4, 4]),
}


def text_of(path):
    return html.unescape(path.read_text(encoding="utf-8"))


def assert_says(text, sentences):
    """It says what was planted, and nothing that holds only for another command."""
    assert [s for s in (NO_ANSWER, HELD_OUT, SEEN) if s in " ".join(text.split())] == sentences


@pytest.mark.parametrize("command", RUNS)
def test_every_output_of_a_run_says_who_is_missing(command, folders):
    folder, (sentences, _) = folders[command], RUNS[command]
    conclusion = text_of(folder / "report.html").split('class="conclusion">')[1].split("</p>")[0]
    files = (text_of(folder / "paper" / name) for name in ("methods.txt", "results.csv"))
    for text in (summary(metrics_of(folder)), conclusion, *files):
        assert_says(text, sentences)


@pytest.mark.parametrize("command", ABLATIONS)
def test_every_output_of_an_ablation_says_who_is_missing(command, folders):
    for name in ("report.html", "ablation.tex", "paper/methods.txt"):
        assert_says(text_of(folders[command] / name), ABLATIONS[command][0])


@pytest.mark.parametrize("command", RUNS | ABLATIONS)
def test_the_flow_adds_up_in_each_class(command, folders):
    flow = pd.read_csv(folders[command] / "paper/flow.csv", index_col="step")
    assert flow.loc["Listed", "images, volumes or series"] == 2 * PATIENTS
    by_class = flow[["patients: normal", "patients: covid"]]
    assert by_class.loc["Listed"].tolist() == [20, 20]
    assert by_class.drop(["Listed", "Included"]).sum().tolist() == [20, 20]
    scored = "Validation" if command == "untested" else "Test"
    assert by_class.loc[scored].tolist() == (RUNS | ABLATIONS)[command][1]
    assert flow["scans"].equals(flow["patients"])  # two images of a patient are one scan


@pytest.mark.parametrize("command", ["train", "crossval"])
def test_the_model_card_and_predict_say_who_is_missing(command, data, folders, tmp_path):
    card = covnet.export(folders[command], tmp_path / "card", skip_onnx=True) / "README.md"
    assert_says(text_of(card), RUNS[command][0])
    table = pd.read_csv(f"{data['data']['root']}/labels.csv")[:1]
    table.assign(path=f"{data['data']['root']}/" + table["path"]).to_csv(tmp_path / "new.csv")
    assert_says(
        covnet.predict(folders[command], tmp_path / "new.csv").track_record, RUNS[command][0]
    )


def test_a_comparison_says_who_is_missing(folders, tmp_path):
    runs = folders["evaluate crossval"], folders["crossval"]
    table = covnet.compare(*runs, out=tmp_path / "table.csv")
    for text in (comparison_summary(table, 0.02), text_of(tmp_path / "table.csv")):
        assert_says(text, [NO_ANSWER, HELD_OUT])


def test_scans_are_counted_as_scans_and_unscored_patients_are_named(data, folders):
    assert metrics_of(folders["evaluate other data"])["refused"] == 3
    limited = {"trainer.limit_test_batches": 1, "data.batch_size": 8}
    text = summary(covnet.evaluate(folders["crossval"], overrides=limited))
    assert "Not scored: 21 patients" in text
    assert_says(text, [NO_ANSWER, HELD_OUT])


def test_an_ablation_is_scored_on_classes_with_other_names(data, folders, tmp_path):
    root = shutil.copytree(data["data"]["root"], tmp_path / "in")
    table = pd.read_csv(root / "labels.csv")
    table.replace({"covid": "SARS-2", "normal": "CAP"}).to_csv(root / "labels.csv", index=False)
    other = own_data(root, rename={"SARS-2": "covid", "CAP": "normal"})
    outcome = covnet.evaluate(folders["ablate"], other, overrides={"report.audit": False})
    assert_says(summary(outcome), [NO_ANSWER, SEEN])
    held_out = pd.read_csv(folders["evaluate ablation"] / "ablation.csv")
    assert [row["value"] for row in outcome["table"]] == pytest.approx(held_out["value"], abs=1e-6)


def test_every_variant_knows_of_the_audit(folders, tmp_path):
    for variant in folders["ablate"].glob("repeat-0/[0-9]*"):
        card = covnet.export(variant, tmp_path / variant.name, skip_onnx=True) / "README.md"
        for text in (text_of(card), text_of(variant / "report.html")):
            assert "A shortcut beats or equals this model" in text


@pytest.mark.parametrize("stages", [["first", "second", "third"], ["1", "2", "3"]])
def test_a_patient_with_scans_in_two_subgroups_counts_in_neither(stages, tmp_path):
    number, visits = np.r_[0:30, 0:10], np.repeat(stages, [30, 5, 5])
    rows = {"patient": [f"MRN{70000 + n}" for n in number], "stage": visits}
    rows |= {"label": np.where(number % 2, "covid", "normal"), "marker": number % 7}
    rows["path"] = [f"{n}.nii.gz" for n in range(40)]
    (root := tmp_path / "scans").mkdir()
    for n, name in enumerate(rows["path"]):
        write_nifti(root / name, phantom_hu(n, slices=2))
    pd.DataFrame(rows).to_csv(root / "labels.csv", index=False)
    run = crossval(root, tmp_path / "run", {"report.subgroups": ["stage"]}, folds=2)
    sizes = {name: row["patients"] for name, row in metrics_of(run)["by_subgroup"]["stage"].items()}
    assert sizes == {stages[0]: 20, "several values": 10}


def test_the_studys_own_test_set_is_not_called_external(tmp_path):
    number = np.arange(24)
    rows = {"patient": [f"MRN{70000 + n}" for n in number], "marker": number % 7}
    rows |= {"label": np.where(number % 2, "covid", "normal")}
    root = write_cohort(tmp_path / "scans", rows | {"part": np.where(number < 6, "test", "train")})
    run = crossval(root, tmp_path / "run", folds=2)
    metrics = covnet.evaluate(
        run, own_data(root), {"report": QUICKEST["report"]}, out=tmp_path / "out"
    )
    assert (metrics["protocol"], metrics["counts"]["patients"]) == ("patient", 6)
    assert "other data" not in (tmp_path / "out/paper/methods.txt").read_text()
