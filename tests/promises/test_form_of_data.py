"""The form of the data does not matter.

The same scans give the same patients and results in folders, in zips and on discs, whether class
folders or a table label them. The same table gives the same results however it was saved.

The owners are `covnet.imaging.finding`, which gives one kind of `Source` for every container, and
`covnet.data.tables.sheets`, which gives one kind of cell for every table.
"""

import re
import shutil
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import covnet
from covnet.data.phantom import draw_patient
from covnet.data.sets import Folder
from covnet.errors import CovnetError
from covnet.imaging import Canvas
from covnet.segmentation import Caution
from tests.cohorts import MARKER, write_cohort
from tests.runs import QUICKEST, metrics_of, own_data, phantom_hu, write_class_folders
from tests.scans import write_dicom, write_disc


class Study(NamedTuple):
    """One scan. Both hospitals number their patients from 1, so an id alone names two people."""

    label: str
    hospital: str
    number: int
    visit: str = ""

    @property
    def place(self):
        return f"{self.label}/{self.hospital}/{self.number}/{self.visit}".rstrip("/")

    @property
    def date(self):
        month = 1 + (self.hospital == "South") + 2 * (self.visit == "later")
        return f"2020{month:02}{self.number + 12}"


STUDIES = [
    Study(label, hospital, number, visit)
    for label, numbers in {"covid": (1, 2), "normal": (3, 4)}.items()
    for hospital in ("North", "South")
    for number in numbers
    for visit in (("first", "later") if (hospital, number) == ("North", 1) else ("",))
]


def zipped(folder):
    shutil.make_archive(folder, "zip", folder)
    shutil.rmtree(folder)


def burnt(folder):
    files = folder.rename(folder.with_name(".files"))
    write_disc(folder, sorted(files.iterdir()))
    shutil.rmtree(files)


CONTAINERS = {"folder": [], "zip": [zipped], "disc": [burnt], "zipped disc": [burnt, zipped]}
OTHER_CONTAINERS = list(CONTAINERS)[1:]


@pytest.fixture(scope="module")
def roots(tmp_path_factory):
    """The root of the studies in each container, with tables that find them in three ways."""
    roots = {container: tmp_path_factory.mktemp("form") / "scans" for container in CONTAINERS}
    for seed, study in enumerate(STUDIES):
        hu = phantom_hu(seed, diseased=study.label == "covid", slices=3)
        tags = {"PatientID": str(study.number), "StudyDate": study.date, "SeriesNumber": 2}
        tags |= {"AccessionNumber": f"A{seed}", "StudyInstanceUID": f"1.2.{seed}"}
        for container, steps in CONTAINERS.items():
            write_dicom(folder := roots[container] / study.place, hu, spacing=(40, 5, 5), **tags)
            for step in steps:
                step(folder)
    for container, root in roots.items():
        suffix = ".zip" if "zip" in container else ""
        keys = {
            "path": {"path": [study.place + suffix for study in STUDIES]},
            "accession": {"AccessionNumber": [f"A{seed}" for seed in range(len(STUDIES))]},
            "id": {
                "PatientID": [study.number for study in STUDIES],
                "StudyDate": [study.date for study in STUDIES],
            },
        }
        for name, columns in keys.items():
            table = pd.DataFrame(STUDIES)[["label", "hospital"]].assign(**columns)
            table.to_csv(root.parent / f"{name}.csv", index=False)
    return roots


def settings(root, labelling):
    if labelling == "class folders":
        return {"patient_folders": "site/number", "folds": 3}
    labels = str(root.parent / f"{labelling}.csv")
    return {"labels": labels, "numbered_within": "hospital", "folds": 3}


def without_container(table):
    """Return a table with each path shortened to the place of its study."""
    place = r"((?:covid|normal)/\w+/\d(?:/first|/later)?)"
    paths = [name for name in ("path", "scan") if name in table]
    shortened = {name: table[name].astype(str).str.extract(place)[0] for name in paths}
    return table.assign(**shortened).reset_index(drop=True)


def cohort_rows(root, **settings):
    cohort = Folder(str(root), canvas=Canvas(32), **settings).cohort
    return without_container(cohort.table)


@pytest.mark.parametrize("labelling", ["class folders", "path", "accession", "id"])
@pytest.mark.parametrize("container", CONTAINERS)
def test_every_form_gives_the_true_patients_and_one_split(roots, container, labelling):
    rows = cohort_rows(roots[container], **settings(roots[container], labelling))
    people = list(dict.fromkeys((study.hospital, study.number) for study in STUDIES))
    # An id from a header is never written, so each person has a pseudonym.
    assert list(rows[["path", "label", "patient"]].drop_duplicates().itertuples(False, None)) == [
        (study.place, study.label, f"patient-{people.index(study[1:3]) + 1:04}")
        for study in STUDIES
    ]
    reference = cohort_rows(roots["folder"], **settings(roots["folder"], "path"))
    pd.testing.assert_frame_equal(rows, reference)


@pytest.mark.parametrize("container", CONTAINERS)
def test_ids_that_two_hospitals_share_are_never_merged_silently(roots, container):
    with pytest.raises(CovnetError, match="ids occur under both hospital"):
        cohort_rows(roots[container], labels=str(roots[container].parent / "path.csv"), folds=3)


@pytest.mark.parametrize("container", CONTAINERS)
def test_one_id_for_everybody_is_told_apart_by_the_names(tmp_path, container):
    for seed, name in enumerate(["Abe", "Bea", "Cal", "Abe"]):
        hu, folder = phantom_hu(seed, slices=1), tmp_path / f"scan{seed}"
        write_dicom(folder, hu, PatientID="CT4711", PatientName=name)
        for step in CONTAINERS[container]:
            step(folder)
    patients = pd.Series([scan.patient for scan in covnet.imaging.find_scans(tmp_path).sources])
    assert patients.factorize()[0].tolist() == [0, 1, 2, 0]


@pytest.fixture(scope="module")
def model(study, tmp_path_factory):
    """A model of other people."""
    data = own_data(study[0], folds=3)
    return covnet.train(QUICKEST, data, overrides={"run_dir": tmp_path_factory.mktemp("model")})


def train(root, model, out):
    run = covnet.train(QUICKEST, own_data(root, **settings(root, "id")), overrides={"run_dir": out})
    return pd.read_csv(run / "predictions.csv")


def evaluate(root, model, out):
    covnet.evaluate(model, own_data(root, **settings(root, "accession")), QUICK_REPORT, out=out)
    return pd.read_csv(out / "predictions.csv")


def predict(root, model, out):
    return covnet.predict(model, root / "covid/North/1").slices


def features(root, model, out):
    return covnet.features(model, root / "covid/North/1").slices


def segment(root, model, out):
    scans = covnet.segment("builtin", root / "covid/North/1", out=out).scans
    return scans.drop(columns="name", errors="ignore")


QUICK_REPORT = {"report": QUICKEST["report"]}


@pytest.mark.parametrize("command", [train, evaluate, predict, features, segment])
def test_every_command_gives_the_same_results_in_every_container(roots, model, command, tmp_path):
    reference = without_container(command(roots["folder"], model, tmp_path / "folder"))
    assert len(reference)
    for container in OTHER_CONTAINERS:
        results = command(roots[container], model, tmp_path / container)
        pd.testing.assert_frame_equal(without_container(results), reference, obj=container)


MARKERS = np.exp(np.random.default_rng(0).normal(6.8, 0.7, 18)).round().astype(int)


def grouped(separator, decimals=""):
    return [f"{value:,}".replace(",", separator) + decimals for value in MARKERS]


TABLES = {
    "German": (grouped("."), {"sep": ";", "encoding": "cp1252"}),
    "German with decimals": (grouped(".", ",0"), {"sep": "\t", "encoding": "utf-16"}),
    "English": (grouped(","), {"encoding": "utf-8-sig"}),
    "French": (grouped("\u202f", ",00"), {"sep": ";"}),
    "Swiss": (grouped("’"), {"sep": ";"}),
    "workbook": (MARKERS, None),
}


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """A plain table, and a model of its one column."""
    rows = {"label": ["normal", "covid"] * 9, "patient": list(map(str, range(18)))}
    root = write_cohort(tmp_path_factory.mktemp("study"), rows | {"marker": MARKERS})
    run = tmp_path_factory.mktemp("marker")
    return root, covnet.train(MARKER, own_data(root, folds=3), overrides={"run_dir": run})


def saved_as(root, name, markers, options):
    table = pd.read_csv(root / "labels.csv").assign(marker=markers)
    path = root / f"{name}.{'xlsx' if options is None else 'csv'}"
    table.to_excel(path, index=False) if options is None else table.to_csv(
        path, index=False, **options
    )
    return path


@pytest.mark.parametrize("form", TABLES)
def test_every_way_to_save_a_table_gives_the_same_numbers(study, form):
    root, run = study
    table = saved_as(root, form, *TABLES[form])
    items = Folder(str(root), labels=str(table)).listing().items
    assert [float(item.columns["marker"]) for item in items] == MARKERS.tolist()
    plain = covnet.predict(run, root / "labels.csv", root / "1.png", root / "2.png").scans
    pd.testing.assert_frame_equal(
        covnet.predict(run, table, root / "1.png", root / "2.png").scans, plain
    )


def test_a_german_table_trains_the_same_model(study, tmp_path):
    root, run = study
    data = own_data(root, folds=3, labels=str(saved_as(root, "German", *TABLES["German"])))
    again = covnet.train(MARKER, data, overrides={"run_dir": tmp_path})
    assert (again / "predictions.csv").read_text() == (run / "predictions.csv").read_text()
    assert metrics_of(again)["patient"] == metrics_of(run)["patient"]


def test_numbers_with_two_readings_are_refused_by_every_command_that_uses_them(study, tmp_path):
    root, run = study
    table = saved_as(root, "unclear", grouped("."), {})
    data, folder = own_data(root, folds=3, labels=str(table)), {"run_dir": tmp_path}
    subgroups = {"report": QUICKEST["report"] | {"subgroups": ["marker"]}}
    for command in (
        lambda: covnet.train(MARKER, data, overrides=folder),
        lambda: covnet.crossval(QUICKEST, data, subgroups, overrides=folder),
        lambda: covnet.evaluate(run, data),
        lambda: covnet.predict(run, table),
    ):
        with pytest.raises(CovnetError, match=r"row \d+: in the column 'marker'.*thousands"):
            command()


def test_variants_keep_the_names_that_were_typed_in_every_output(study, tmp_path):
    names = {"1.1": "1.1", "1.10": "1.10", "off": "off", "5%_&ü": r"5\%\_\&\"{u}"}
    lines = [f"{name}: {{model.head.l2: {number}}}" for number, name in enumerate(names, 1)]
    (variants := tmp_path / "variants.yaml").write_text("\n".join(lines), encoding="utf-8")
    data, folder = own_data(study[0], folds=2), {"run_dir": tmp_path / "ablation"}
    out = covnet.ablate(MARKER, data, overrides=folder, variants=variants)
    table = pd.read_csv(out / "ablation.csv", dtype=str, keep_default_na=False)
    assert list(dict.fromkeys(table.iloc[:, 0])) == list(names)
    latex = (out / "ablation.tex").read_text(encoding="ascii")
    for escaped in names.values():
        assert re.search(rf"^{re.escape(escaped)} ", latex, re.MULTILINE)


@pytest.mark.parametrize("command", [covnet.train, covnet.crossval, covnet.ablate])
@pytest.mark.parametrize("has_table", [False, True])
def test_a_relative_root_gives_the_patients_of_its_folders(
    command, has_table, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    people = sorted(write_class_folders(tmp_path / "scans").glob("*/*"))
    if has_table:
        rows = [f"{at.parent.name}/{at.name},{at.parent.name}" for at in people]
        (tmp_path / "scans/labels.csv").write_text("\n".join(["path,label", *rows]))
    settings = {"run_dir": "run", "data.folds": 3, "model.branches.lbp": {}}
    run = command(QUICKEST, own_data("./scans"), overrides=settings)
    splits = pd.concat(map(pd.read_csv, run.rglob("split.csv")))
    assert (splits["patient"] == splits["path"].str.split("/").str[1]).all()


@pytest.mark.parametrize("turns", range(4))
def test_an_image_on_its_side_gets_no_grade_and_no_share_of_a_side(turns, tmp_path):
    upright = draw_patient(1, diseased=True, slices=10, size=128).slices[5]
    Image.fromarray(np.rot90(upright, turns)).save(tmp_path / "slice.png")
    row = covnet.segment("builtin", tmp_path / "slice.png", out=tmp_path / "out").scans.iloc[0]
    is_sideways = turns % 2 == 1
    assert (Caution.SIDEWAYS in row.caution, row.grade == "") == (is_sideways, is_sideways)
    assert row[["right_share", "left_share"]].isna().tolist() == [is_sideways] * 2
    assert row.lesion_share > 0


def test_another_hospitals_spelling_of_an_answer_gives_the_same_results(tmp_path):
    number = np.arange(48)
    is_male, has_sign = number // 2 % 2, number % 2 ^ (number % 5 == 0)
    rows = {"label": np.where(number % 2, "covid", "normal"), "patient": number.astype(str)}

    def answers(sexes, signs):
        return {"sex": np.array(sexes)[is_male], "sign": np.array(signs)[has_sign]}

    usual, other = (
        answers(["F", "M"], ["neg", "pos"]),
        answers(["Female", "Male"], ["Negative", "+ve"]),
    )
    root = write_cohort(tmp_path / "scans", rows | usual)
    settings = {"model.branches.marker.columns": ["sex", "sign"], "run_dir": tmp_path / "run"}
    run = covnet.train(MARKER, own_data(root, folds=3), overrides=settings)

    def predicted(columns):
        table = pd.read_csv(root / "labels.csv").assign(**columns)
        table.loc[0, "sign"] = ""
        table.assign(path=f"{root}/" + table["path"]).to_csv(tmp_path / "new.csv", index=False)
        return covnet.predict(run, tmp_path / "new.csv").scans

    expected = predicted(usual)
    assert len(expected) == len(number)
    pd.testing.assert_frame_equal(predicted(other), expected)


def test_two_rows_of_a_scan_must_agree_in_the_columns_that_are_used(study, tmp_path):
    root, run = study
    table = pd.read_csv(root / "labels.csv", dtype=str).assign(lesion="first")
    plain = covnet.predict(run, root / "labels.csv").scans

    def with_second_row(first, second):
        again = table[2:3].assign(marker=second, lesion="second")
        both = pd.concat(
            [table.assign(marker=table["marker"].mask(table.index == 2, first)), again]
        )
        both.to_csv(path := root / "two_rows.csv", index=False)
        return path

    value = table["marker"][2]
    for cells in ((value, f"{value}.0"), (value, ""), ("", value)):
        pd.testing.assert_frame_equal(covnet.predict(run, with_second_row(*cells)).scans, plain)
    path = with_second_row(value, "7")
    data = own_data(root, folds=3, labels=str(path))
    for command in (
        lambda: covnet.predict(run, path),
        lambda: covnet.train(MARKER, data, overrides={"run_dir": tmp_path}),
    ):
        with pytest.raises(CovnetError, match=r"row 20 contradicts row 4 .* column 'marker'"):
            command()


def test_a_number_in_another_unit_or_a_missing_one_gets_a_caution(tmp_path, caplog):
    rows = {"label": ["normal", "covid"] * 9, "patient": list(map(str, range(18)))}
    root = write_cohort(tmp_path / "scans", rows | {"Marker (mg/l)": MARKERS})
    run = covnet.train(MARKER, own_data(root, folds=3), overrides={"run_dir": tmp_path / "run"})
    table = pd.read_csv(root / "labels.csv").drop(columns="Marker (mg/l)")

    def cautioned(heading, values):
        table.assign(**{heading: values}).to_csv(root / "new.csv", index=False)
        return covnet.predict(run, root / "new.csv").scans["caution"].str.contains("unit").sum()

    assert cautioned("marker", MARKERS) == cautioned("MARKER [mg/L]", MARKERS) == 0
    assert cautioned("marker", MARKERS * 1000) == cautioned("Marker (mg/dl)", MARKERS) == 18
    assert cautioned("marker", [10**6, None, *MARKERS[2:]]) == 1
    cautions = covnet.predict(run, root / "new.csv").scans["caution"]
    assert np.flatnonzero(cautions.str.contains("lacks 1 of the model's 1 input")).tolist() == [1]
    card = (covnet.export(run, tmp_path / "out", skip_onnx=True) / "README.md").read_text()
    assert "path, Marker (mg/l)." in card

    rows["patient"] = [f"MRN{70000 + n}" for n in range(18)]
    other = write_cohort(tmp_path / "other", rows | {"marker": MARKERS * 1000}, first_image=50)
    with caplog.at_level("INFO"):
        covnet.evaluate(run, own_data(other))
    assert "17 more: the value or the unit of 'marker'" in caplog.text


def test_a_relative_table_is_not_reported_as_left_out(study, monkeypatch, caplog):
    root, run = study
    monkeypatch.chdir(root.parent)
    with caplog.at_level("INFO"):
        covnet.predict(run, f"{root.name}/labels.csv")
    assert "labels.csv" not in caplog.text


def test_predict_says_which_heading_the_files_need(study):
    root, run = study
    table = pd.read_csv(root / "labels.csv").rename(columns={"path": "Datei"})
    table.to_csv(root / "datei.csv", index=False)
    with pytest.raises(CovnetError, match=r"Give the column of files the heading 'path'\.$"):
        covnet.predict(run, root / "datei.csv")


def test_a_datasets_sections_may_be_dicts_as_in_yaml(study):
    data = Folder(str(study[0]), canvas={"size": 64}, reading={"window": [-1000, 400]})
    assert (data.intake.canvas, data.intake.hu_window) == (Canvas(64), (-1000, 400))
