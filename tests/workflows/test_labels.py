"""Each scan gets the label that its owner meant, and nothing else enters training."""

import datetime

import numpy as np
import openpyxl
import pandas as pd
import pytest
from PIL import Image
from scipy import ndimage

import covnet
from covnet import CovnetError
from covnet.data.phantom import draw_patient
from tests.runs import (
    QUICKEST,
    metrics_of,
    phantom_hu,
    split_of,
    write_class_folders,
    write_images,
)
from tests.scans import write_dicom, write_nifti


@pytest.fixture
def root(tmp_path):
    for person in range(10):
        write_images(tmp_path / "in", person, [f"{person}.png"])
    return tmp_path / "in"


def rows_of(labels=("normal", "covid")):
    rows = [[f"{n}.png", labels[n % 2], f"Zoë{n}", "fine"] for n in range(10)]
    return [["path", "label", "patient", "notes"], *rows]


def write_table(root, rows, encoding="utf-8"):
    (root / "labels.csv").write_bytes("\r\n".join(map(",".join, rows)).encode(encoding))


@pytest.mark.parametrize(
    "labels",
    [("COVID (-)", "COVID (+)"), ("lesion <25%", "lesion >25%"), ("-ve", "+ve"), ("g 1.5", "g 15")],
)
def test_signs_distinguish_classes(labels, root, tmp_path):
    write_table(root, rows_of(labels))
    split = split_of(root, tmp_path / "run", **{} if "+" in labels[1] else {"positive": labels[1]})
    assert split["label"].str.removeprefix("'").tolist() == list(labels) * 5
    assert covnet.load(tmp_path / "run").classes == list(labels)


def test_labels_with_decimals_are_those_numbers(root, tmp_path):
    rows = rows_of(("0.0", "1.0"))
    rows[-1][1] = "1"
    write_table(root, rows)
    assert split_of(root, tmp_path / "run")["label"].tolist() == ["0.0", "1.0"] * 5
    assert covnet.load(tmp_path / "run").classes == ["0.0", "1.0"]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_excels_encodings_are_read(encoding, root, tmp_path):
    write_table(root, rows_of(), encoding)
    assert split_of(root, tmp_path / "run")["patient"].tolist() == [f"Zoë{n}" for n in range(10)]


@pytest.mark.parametrize("closer", ["fine", 'nodule 5"'])
def test_an_unclosed_quote_is_named(closer, root, tmp_path):
    rows = rows_of()
    rows[3][3], rows[8][3] = '"see report', closer
    write_table(root, rows)
    with pytest.raises(CovnetError, match=r"row 4: a quote .* is not closed"):
        split_of(root, tmp_path / "run")


def test_a_note_of_several_lines_is_one_cell(root, tmp_path):
    rows = rows_of()
    rows[3][3] = '"cough,\nfever, chills"'
    write_table(root, rows)
    assert len(split_of(root, tmp_path / "run")) == 10


@pytest.mark.parametrize("missing", ["#N/A", "#WERT!", "#DIV/0!", "n/a", "NA", "nan", "-"])
def test_a_missing_label_is_no_class(missing, root, tmp_path):
    rows = rows_of()
    rows[4][1] = missing
    write_table(root, rows)
    with pytest.raises(CovnetError, match=r"row 5: the label is .* not a class"):
        split_of(root, tmp_path / "run")


def test_a_workbook_with_a_stray_cell_and_merged_cells(root, tmp_path):
    write_images(root, 99, ["10.png"])
    book = openpyxl.Workbook()
    for row in [*rows_of(), ["10.png"]]:
        book.active.append(row)
    book.active.merge_cells("B11:B12")
    book.active.merge_cells("C11:C12")
    book.active["XFD20000"] = "x"
    book.save(root / "labels.xlsx")
    last = split_of(root, tmp_path / "run").iloc[-1]
    assert (last["path"], last["label"], last["patient"]) == ("10.png", "covid", "Zoë9")


def without_lungs(hu):
    return np.where([ndimage.binary_fill_holes(plane > -300) for plane in hu], 40, -1000)


@pytest.mark.parametrize("date", ["20200417", "2020-04-17", "17.04.2020", "4/17/2020", None])
def test_a_table_is_matched_on_every_tag_that_it_gives(date, tmp_path):
    root, rows = tmp_path / "in", []
    for person in range(10):
        for name, day in (("now", "20200417"), ("old", "20150101")):
            hu = phantom_hu(person + 50 * (name == "old"), slices=3)
            write_dicom(root / f"{name}{person}", hu, PatientID=f"00{person + 1}", StudyDate=day)
        label = "covid" if person % 2 else "normal"
        rows.append([person + 1, date or datetime.date(2020, 4, 17), label])
    table = pd.DataFrame(rows, columns=["PatientID", "StudyDate", "label"])
    if date:
        table.to_csv(root / "labels.csv", index=False)
    else:
        table.to_excel(root / "labels.xlsx", index=False)
    assert split_of(root, tmp_path / "run")["path"].tolist() == [f"now{n}" for n in range(10)]


@pytest.mark.parametrize("open_lungs", ["lung_area", "all", None])
def test_a_scan_without_lungs_never_enters_training(open_lungs, tmp_path):
    root = write_class_folders(tmp_path / "in")
    abdomen = without_lungs(phantom_hu(0))
    abdomen[:, 30:34, 20:24] = -900  # gas in the bowel
    write_dicom(root / "covid/person100/abdomen", abdomen, PatientID="")
    Image.fromarray(((abdomen[0] + 1250) / 6).astype("uint8")).save(root / "covid/person100/a.png")
    settings = {"open_lungs": open_lungs} if open_lungs else {}
    assert len(split_of(root, tmp_path / "run", **settings)) == 24


def test_masks_beside_the_images_are_not_ct(tmp_path):
    root = write_class_folders(tmp_path / "in")
    phantom = draw_patient([1000, 100], diseased=True, slices=2, size=64)
    folder = root / "covid/person100"
    Image.fromarray(phantom.lungs[0]).save(folder / "0_mask.png")
    Image.fromarray(~phantom.lungs[1]).convert("L").save(folder / "inverted.jpg", quality=90)
    write_nifti(folder / "seg.nii.gz", phantom.lungs)
    write_nifti(folder / "seg255.nii.gz", ~phantom.lungs * np.uint8(255))
    assert len(split_of(root, tmp_path / "run")) == 24


def test_merged_sets_keep_their_own_settings_and_labels(root, tmp_path):
    write_table(root, rows_of(("clear", "lesion")))
    (root / "labels.csv").rename(tmp_path / "table.csv")
    for seed in range(5):
        phantom = draw_patient([4000, seed], diseased=True, slices=4, size=64)
        phantom.lesions[:2] = False
        write_nifti(tmp_path / f"masked/images/{seed}.nii.gz", phantom.slices)
        write_nifti(tmp_path / f"masked/lesions/{seed}.nii.gz", phantom.lesions)
    labels = {"clear": "normal", "lesion": "covid"}
    sets = {
        "a": {"name": "folder", "root": str(root), "table": str(tmp_path / "table.csv")},
        "b": {"name": "masks", "root": str(tmp_path / "masked")},
    }
    data = {"name": "merged", "sets": {k: v | {"labels": labels} for k, v in sets.items()}}
    overrides = {"run_dir": tmp_path / "run", "data.open_lungs": "all"}
    run = covnet.train(QUICKEST, {"data": data}, overrides=overrides)
    expected = ["normal", "covid"] * 5 + ["normal", "normal", "covid", "covid"] * 5
    assert pd.read_csv(run / "split.csv")["label"].tolist() == expected
    assert covnet.evaluate(run)["slice"] == metrics_of(run)["slice"]
