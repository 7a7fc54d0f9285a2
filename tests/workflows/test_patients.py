"""No person is in two sets, however a cohort is filed."""

import unicodedata

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import covnet
from covnet import CovnetError
from covnet.data.phantom import draw_patient
from tests.runs import QUICKEST, metrics_of, own_data, split_of, write_class_folders, write_images
from tests.scans import write_dicom, write_nifti

CLASSES = ("normal", "covid")


def write_scan(folder, seed, kind, **tags):
    """Write a scan of an anatomy of its own, so that only the filing says whose it is."""
    if kind == "png":
        return write_images(folder, seed, [f"{seed}.png"])
    levels = draw_patient([5000, seed], diseased=False, slices=2, size=64).slices
    hu = (levels / 255 * 1500 - 1250).round().astype("int16")
    if kind == "nifti":
        return write_nifti(folder / f"{seed}.nii.gz", hu)
    return write_dicom(folder / f"study{seed}", hu, **tags)


def assert_people(split, people):
    """Each true person is one patient, in one set."""
    groups = split.groupby(np.asarray(people))
    assert (groups["patient"].nunique().max(), groups["part"].nunique().max()) == (1, 1)
    assert split["patient"].nunique() == len(groups)


@pytest.mark.parametrize(
    "scans",
    [
        [("dicom", "A{}"), ("dicom", "B{}")],
        [("dicom", "A{}"), ("nifti", "")],
        [("dicom", "A{}"), ("png", "")],
        [("dicom", "Anonymous"), ("dicom", "Anonymous{}")],
    ],
    ids=["two ids", "beside NIfTI", "beside PNG", "anonymous"],
)
def test_a_patients_folder_joins_all_that_it_holds(scans, tmp_path):
    for person in range(10):
        folder = tmp_path / "in" / CLASSES[person % 2] / f"Doe{person}"
        for number, (kind, header) in enumerate(scans):
            write_scan(folder, 2 * person + number, kind, PatientID=header.format(person))
    split = split_of(tmp_path / "in", tmp_path / "run")
    assert_people(split, split["path"].str.split("/").str[1])


def test_a_name_and_birth_date_join_two_ids(tmp_path):
    for seed in range(20):
        person = seed // 2
        tags = {"PatientName": f"Doe{person}^Jo", "PatientBirthDate": f"195{person}0102"}
        write_scan(tmp_path / "in" / CLASSES[person % 2], seed, "dicom", **tags)
    split = split_of(tmp_path / "in", tmp_path / "run")
    assert_people(split, split["path"].str.extract(r"(\d+)")[0].astype(int) // 2)


SPELLINGS = {
    "accents": lambda n: (f"Zoë{n}", unicodedata.normalize("NFD", f"Zoë{n}")),
    "decimals": lambda n: (f"471{n}", f"471{n}.0"),
    "zeros": lambda n: (f"00{n + 1}", f"{n + 1}"),
    "spaces": lambda n: (f"Case {n}", f"Case\u00a0 {n}\u200b"),
}


@pytest.mark.parametrize("filing", ["table", "folders"])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_two_spellings_are_one_patient(spelling, filing, tmp_path):
    root, rows, typed = tmp_path / "in", ["path,label,patient"], set()
    for seed in range(20):
        name, label = SPELLINGS[spelling](seed // 2)[seed % 2], CLASSES[seed // 2 % 2]
        write_scan(root if filing == "table" else root / label / name, seed, "png")
        rows.append(f"{seed}.png,{label},{name}")
        typed.add(name)
    if filing == "table":
        (root / "labels.csv").write_text("\n".join(rows), encoding="utf-8")
    split = split_of(root, tmp_path / "run")
    assert_people(split, split["path"].str.extract(r"(\d+)\.png")[0].astype(int) // 2)
    assert set(split["patient"]) <= typed


@pytest.mark.parametrize("seed", range(8))
def test_no_person_is_in_two_sets_however_the_cohort_is_filed(seed, tmp_path):
    rng, root = np.random.default_rng(seed), tmp_path / "in"
    filing = ["folders", "table", "headers", "table beside folders"][seed % 4]
    wrapper = rng.choice(["", "export/"])
    rows, owner = ["path,label,patient"], {}
    for person in range(12):
        label, spellings = CLASSES[person % 2], SPELLINGS[rng.choice(list(SPELLINGS))](person + 100)
        for number in range(rng.integers(1, 3)):
            scan, name = 100 * person + number, str(rng.choice(spellings))
            kind = "dicom" if filing == "headers" else rng.choice(["png", "nifti", "dicom"])
            folder = {
                "folders": f"{label}/{wrapper}{name}",
                "table": "all",
                "headers": label,
                "table beside folders": f"{wrapper}{spellings[0]}",
            }[filing]
            header = name if filing == "headers" else rng.choice([f"H{scan}", "Anonymous"])
            tags = {"PatientID": str(header), "SpecificCharacterSet": "ISO_IR 192"}
            write_scan(root / folder, scan, kind, **tags)
            file = {"png": f"{scan}.png", "nifti": f"{scan}.nii.gz", "dicom": f"study{scan}"}[kind]
            owner[f"{folder}/{file}"] = person
            rows.append(f"{folder}/{file},{label},{name if filing == 'table' else f'visit{scan}'}")
    if filing.startswith("table"):
        (root / "labels.csv").write_text("\n".join(rows), encoding="utf-8")
    split = split_of(root, tmp_path / "run")
    assert len(split) == len(owner)
    assert_people(split, split["path"].map(owner))


def test_near_copies_under_two_ids_stay_together(tmp_path):
    root = write_class_folders(tmp_path / "in", patients=7, size=128)
    copy = Image.open(root / "covid/person100/0.png").resize((150, 140), Image.Resampling.BICUBIC)
    copy.save(root / "covid/person105/copy.jpg", quality=90)
    split = split_of(root, tmp_path / "run")
    assert_people(split, split["path"].str.split("/").str[1].replace("person105", "person100"))


def test_the_near_copy_in_cc_ccii_joins_its_patients(real_data, tmp_path):
    patients = split_of(real_data / "cc-ccii", tmp_path).set_index("path")["patient"]
    assert patients[patients.index.str.contains("CP_638/|CP_2454/")].nunique() == 1


def write_hospitals(root, **columns):
    """Three hospitals of eight patients, and a table with some further columns."""
    rows = []
    for person in range(24):
        write_images(root, person, [f"{person}.png"], diseased=person % 2 == 1)
        row = {"path": f"{person}.png", "label": CLASSES[person % 2], "patient": f"P{person}"}
        rows.append(row | {name: values[person // 8] for name, values in columns.items()})
    pd.DataFrame(rows).to_csv(root / "labels.csv", index=False)
    return root


def test_crossval_never_trains_on_the_datas_own_test_set(tmp_path):
    data = own_data(write_hospitals(tmp_path / "in", part=["train", "train", "test"]), folds=3)
    run = covnet.crossval(QUICKEST, data, overrides={"run_dir": tmp_path / "run"})
    for fold in range(3):
        used = pd.read_csv(run / f"fold-{fold}/split.csv").query("part in ['train', 'val']")
        assert used["patient"].str[1:].astype(int).max() < 16
    assert metrics_of(run)["counts"]["patients"] == 16
    assert covnet.evaluate(run, data)["counts"]["patients"] == 8


def test_each_group_is_left_out_in_turn(tmp_path):
    root = write_hospitals(tmp_path / "in", Hospital=["North", "South", "=West"])
    table = pd.read_csv(root / "labels.csv")
    table.loc[0, "patient"] = "P8"  # scanned in two hospitals
    table[(table.index < 16) | (table["label"] == "covid")].to_csv(root / "labels.csv", index=False)
    data = own_data(root, group="hospital")
    run = covnet.crossval(QUICKEST, data, overrides={"run_dir": tmp_path / "run"})
    metrics = metrics_of(run)
    assert [fold["group"] for fold in metrics["folds"]] == ["=West", "North", "South"]
    assert pd.read_csv(run / "predictions.csv")["fold"].tolist() == [0] * 4 + [1] * 8 + [2] * 8
    parts = pd.read_csv(run / "fold-1/split.csv").set_index("path")["part"]
    assert (set(parts[:8]), parts["8.png"]) == ({"test"}, "held_out")
    assert "=West" not in (run / "report.html").read_text()  # It has four patients.
    assert covnet.evaluate(run)["folds"] == metrics["folds"]
    with pytest.raises(CovnetError, match="Did you mean Hospital"):
        covnet.crossval(QUICKEST, own_data(root, group="hospitl"))


@pytest.mark.parametrize(
    ("folder", "levels"),
    [
        (lambda n: f"{'ABCDE'[n // 6]}/Doe{n}", "site/patient"),
        (
            lambda n: f"{'ABCDE'[n % 2 * 3 + n // 2 % (3 - n % 2)]}/{n}",
            "site/patient",
        ),
        (lambda n: f"site{n // 6}/{n % 6}", "site/number"),
        (lambda n: f"{n // 2 + 1}", "number"),
    ],
    ids=["sites", "sites of one class", "numbered in sites", "numbered in classes"],
)
def test_an_ambiguous_tree_is_named_and_can_be_settled(folder, levels, tmp_path):
    for person in range(30):
        write_scan(tmp_path / "in" / CLASSES[person % 2] / folder(person), person, "png")
    with pytest.raises(CovnetError, match=f"ambiguous.*{levels}"):
        split_of(tmp_path / "in", tmp_path / "refused")
    split = split_of(tmp_path / "in", tmp_path / "run", patient_folders=levels)
    assert split["patient"].nunique() == 30


@pytest.mark.parametrize("visit", ["visit{}", "2020-04-0{}", "series_{}"])
def test_a_patients_several_visits_are_not_ambiguous(visit, tmp_path):
    for seed in range(30):
        folder = tmp_path / "in" / CLASSES[seed // 3 % 2] / f"Doe{seed // 3}"
        write_scan(folder / visit.format(seed % 3 + 1), seed, "png")
    assert split_of(tmp_path / "in", tmp_path / "run")["patient"].nunique() == 10


def test_the_builtin_segmenter_is_not_tested_on_its_training_data(tmp_path, monkeypatch):
    monkeypatch.setenv("COVNET_DATA", str(tmp_path))
    for label in ("images", "lungs", "lesions"):
        write_images(tmp_path / "lesions" / label, 0, ["0.png"])
    guided = {"model.branches.lesion_map": {}, "run_dir": str(tmp_path / "run")}
    with pytest.raises(CovnetError, match="segmenter was trained on"):
        covnet.train(QUICKEST, "data/lesions.yaml", guided)
    with pytest.raises(CovnetError, match="segmenter was trained on"):
        covnet.evaluate("builtin", "data/lesions.yaml")
