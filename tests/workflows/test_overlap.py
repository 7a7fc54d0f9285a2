"""`evaluate` leaves out a model's own patients, or says that it cannot tell."""

import hashlib
import shutil
from zipfile import ZipFile

import pandas as pd
import pytest
from PIL import Image

import covnet
from covnet import CovnetError
from covnet.data.phantom import draw_patient
from tests.runs import QUICKEST, contents, own_data, split_of, write_images
from tests.scans import write_dicom

CLASSES = ("normal", "covid")


def write_visit(root, names, *, anatomy=0, later=False, dicom=False):
    """File a scan for each name. A later one shows the same anatomy at other levels."""
    for person, name in enumerate(names):
        levels = draw_patient([anatomy, person], diseased=False, slices=4 + later, size=64).slices
        folder = root / CLASSES[person % 2] / ("" if dicom else name)
        if dicom:
            write_dicom(folder / f"{person}", levels / 255 * 1500 - 1250, PatientID=name)
            continue
        folder.mkdir(parents=True)
        for index, pixels in enumerate(levels):
            Image.fromarray(pixels).save(folder / f"{index}.png")
    return root


def outcome(run, root):
    metrics = covnet.evaluate(run, own_data(root))
    return metrics["protocol"], metrics["known_patients"], metrics["counts"]["patients"]


@pytest.mark.parametrize("dicom", [False, True])
@pytest.mark.parametrize("form", ["{}", "MRN77{}"])
def test_follow_ups_are_left_out_whatever_became_of_the_training_data(form, dicom, tmp_path):
    names, run = [form.format(number) for number in range(1, 15)], tmp_path / "run"
    first = write_visit(tmp_path / "first", names[:12], dicom=dicom)
    tested = split_of(first, run).query("part == 'test'")["patient"].nunique()
    later = write_visit(tmp_path / "later", names, later=True, dicom=dicom)
    shutil.rmtree(first)
    assert outcome(run, later) == ("external", 12 - tested, tested + 2)


def test_strangers_who_share_a_number_are_kept(tmp_path):
    names = [str(number) for number in range(1, 21)]
    split_of(write_visit(tmp_path / "first", names), tmp_path / "run")
    shutil.rmtree(tmp_path / "first")
    other = write_visit(tmp_path / "other", names, anatomy=1)
    assert outcome(tmp_path / "run", other) == ("external", 0, 20)


def test_one_namesake_cannot_be_told_from_a_stranger(tmp_path):
    split = split_of(write_visit(tmp_path / "first", list(map(str, range(12)))), tmp_path / "run")
    names = [split.query("part == 'train'")["patient"].iloc[0], "Doe", "Roe", "Poe"]
    other = write_visit(tmp_path / "other", names, anatomy=1)
    assert outcome(tmp_path / "run", other) == ("unverified", 0, 4)


def test_a_resized_copy_under_another_name_is_left_out(tmp_path):
    for seed in range(12):
        write_images(
            tmp_path / "first" / CLASSES[seed % 2] / f"Doe{seed}", seed, ["0.png"], size=128
        )
    split = split_of(tmp_path / "first", tmp_path / "run")
    for number, path in enumerate(split["path"]):
        (folder := tmp_path / "other" / path.split("/")[0] / f"Roe{number}").mkdir(parents=True)
        Image.open(tmp_path / "first" / path).resize((160, 150)).save(folder / "0.jpg", quality=90)
    shutil.rmtree(tmp_path / "first")
    tested = split["part"].eq("test").sum()
    assert outcome(tmp_path / "run", tmp_path / "other") == ("external", 12 - tested, tested)


def test_the_roster_gives_no_header_away(tmp_path):
    names = [f"MRN77{number}" for number in range(12)]
    split_of(write_visit(tmp_path / "first", names, dicom=True), tmp_path / "run")
    written = b"".join(contents(tmp_path / "run").values()).lower()
    assert written.count(b"patient-0001") > 1
    assert len(ZipFile(tmp_path / "run/roster.zip").namelist()) == 1 + 12 * 4
    for name in map(str.encode, map(str.lower, names)):
        assert name not in written
        assert hashlib.sha256(name).hexdigest()[:16].encode() not in written


def test_a_run_without_a_roster_needs_its_data_but_not_its_labels(tmp_path):
    names, run = [f"MRN77{number}" for number in range(14)], tmp_path / "run"
    first = write_visit(tmp_path / "first", names[:12], dicom=True)
    paths = [f"{CLASSES[n % 2]}/{n}" for n in range(12)]
    table = pd.DataFrame({"path": paths, "label": CLASSES * 6})
    table.to_csv(first / "labels.csv", index=False)
    tested = split_of(first, run).query("part == 'test'")["patient"].nunique()
    (run / "roster.zip").unlink()
    later = write_visit(tmp_path / "later", names, later=True, dicom=True)
    table.assign(label=CLASSES[::-1] * 6).to_csv(first / "labels.csv", index=False)
    assert outcome(run, later) == ("external", 12 - tested, tested + 2)
    shutil.rmtree(first)
    assert outcome(run, later) == ("unverified", 0, 14)


def test_the_folds_share_a_roster_and_each_knows_its_own_patients(tmp_path):
    names = [f"MRN77{number}" for number in range(12)]
    data = own_data(write_visit(tmp_path / "first", names), folds=3)
    run = covnet.crossval(QUICKEST, data, overrides={"run_dir": tmp_path / "run"})
    later = write_visit(tmp_path / "later", names, later=True)
    assert list(run.rglob("roster.zip")) == [run / "roster.zip"]
    assert outcome(run / "fold-1", later) == ("external", 8, 4)
    with pytest.raises(CovnetError, match="trained on all 12"):
        outcome(run, later)


def test_every_output_of_an_exported_model_says_that_the_overlap_is_unknown(tmp_path, caplog):
    root = write_visit(tmp_path / "first", [f"MRN77{number}" for number in range(12)])
    settings = {"model.head.kind": "logistic", "run_dir": tmp_path / "run"}
    run = covnet.train(QUICKEST, own_data(root), overrides=settings)
    model = covnet.export(run, tmp_path / "model", skip_onnx=True)
    out = tmp_path / "out"
    assert covnet.evaluate(model, own_data(root), out=out)["protocol"] == "unverified"
    for name in ("report.html", "paper/methods.txt", "paper/results.csv"):
        text = (out / name).read_text()
        assert "is unknown" in text
        assert "external" not in text
        assert "in common" not in text


def test_each_site_is_told_apart_when_all_count_from_one(tmp_path):
    names, sites = [str(number) for number in range(1, 17)], ["North", "South", "West"]

    def study(root, chosen, **when):
        for site in chosen:
            write_visit(root / site, names, anatomy=sites.index(site), **when)
        rows = [
            {"path": f"{site}/{label}/{name}", "label": label, "patient": name, "site": site}
            for site in chosen
            for name, label in zip(names, CLASSES * 8, strict=True)
        ]
        pd.DataFrame(rows).to_csv(root / "labels.csv", index=False)
        return root

    split = split_of(study(tmp_path / "a", sites[:2]), tmp_path / "run", numbered_within="site")
    trained = split.query("part != 'test'")["patient"].drop_duplicates()
    south = trained.str.startswith("South").sum()
    alone = study(tmp_path / "b", ["South"], later=True)
    assert outcome(tmp_path / "run", alone) == ("external", south, 16 - south)
    both = own_data(study(tmp_path / "c", sites[1:], later=True), numbered_within="site")
    assert covnet.evaluate(tmp_path / "run", both)["known_patients"] == south
    split = split_of(study(tmp_path / "d", ["South"]), tmp_path / "unnamed")
    south = split.query("part != 'test'")["patient"].nunique()
    assert covnet.evaluate(tmp_path / "unnamed", both)["known_patients"] == south
