"""Every scan that is not used stays on the cohort, with its patient, class and reason."""

import numpy as np
import pandas as pd
from PIL import Image

from covnet.data.exclusions import Reason
from covnet.data.sets import Folder, Merged
from covnet.imaging import Canvas
from tests.runs import write_class_folders, write_images


def excluded(data):
    return data.read(data.needs(data.classes)).excluded


def test_exclusions_use_the_cohorts_patients_and_scans(tmp_path):
    write_class_folders(tmp_path, patients=2)
    (tmp_path / "covid/blank").mkdir()
    for name in ("blank/0.png", "blank/1.png", "person100/1.png", "person100/0_lungs.png"):
        Image.fromarray(np.zeros((64, 64), np.uint8)).save(tmp_path / "covid" / name)
    write_images(tmp_path / "more", 7, ["unlabelled.png"])
    write_images(tmp_path / "other", 8, ["unlisted.png"])
    folders = sorted(folder for folder in tmp_path.glob("*/*") if folder.is_dir())
    rows = [(f"{f.parent.name}/{f.name}", f.parent.name, f.name) for f in folders]
    rows += [("more/unlabelled.png", "", "person0"), ("lost.nii", "COVID", "person1")]
    pd.DataFrame(rows, columns=["path", "label", "patient"]).to_csv(tmp_path / "labels.csv")

    exclusions = excluded(Folder(str(tmp_path), skip_missing=True, canvas=Canvas(32)))
    assert {one.path: (one.patient, one.scan, one.label, one.reason) for one in exclusions} == {
        "labels.csv, row 8": ("person1", "labels.csv, row 8", "covid", Reason.NO_SCAN),
        "other/unlisted.png": ("excluded-0001", "other/unlisted.png", None, Reason.NO_ROW),
        "more/unlabelled.png": ("person0", "person0", None, Reason.NO_LABEL),
        "covid/blank/0.png": ("excluded-0002", "excluded-0002", "covid", Reason.UNSUITABLE),
        "covid/blank/1.png": ("excluded-0002", "excluded-0002", "covid", Reason.UNSUITABLE),
        "covid/person100/1.png": ("person100", "person100", "covid", Reason.UNSUITABLE),
    }


def test_a_class_that_a_merged_set_drops_is_counted(tmp_path):
    write_class_folders(tmp_path, ("normal", "covid", "flu"), patients=2)
    labels = {"normal": "normal", "covid": "covid", "flu": None}
    member = {"name": "folder", "root": str(tmp_path), "labels": labels}
    exclusions = excluded(Merged(sets={"a": member}, canvas=Canvas(32)))
    assert [(one.patient, one.reason) for one in exclusions] == [
        (f"excluded-000{number}", Reason.UNUSED_CLASS) for number in (1, 1, 2, 2)
    ]
