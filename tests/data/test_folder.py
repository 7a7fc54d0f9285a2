import logging
import os
import shutil

import pytest
from PIL import Image

from covnet import CovnetError
from covnet.data.sets.folder import Folder
from covnet.imaging import Canvas
from tests.runs import phantom_hu, write_class_folders, write_images
from tests.scans import write_dicom, write_nifti


def loaded(root, **settings):
    data = Folder(root=str(root), canvas=Canvas(32), **settings)
    return data.read(data.needs(data.classes))


@pytest.fixture
def root(tmp_path):
    return write_class_folders(tmp_path / "scans")


def test_class_folders_with_patients(root):
    data = loaded(root)
    assert (data.classes, data.patients) == (("normal", "covid"), "given")
    row = data.table.iloc[0]
    assert (row.path, row.patient, row.scan) == (
        "covid/person100/0.png",
        "person100",
        "person100",
    )


def test_litter_and_a_level_from_unzipping_change_nothing(root, tmp_path):
    clean = loaded(root).table
    shutil.copytree(root, tmp_path / "zip" / "scans")
    for litter in ("__MACOSX/scans/._a.png", "scans/covid/.DS_Store", "scans/normal/Thumbs.db"):
        (tmp_path / "zip" / litter).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "zip" / litter).write_bytes(b"\0")
    messy = loaded(tmp_path / "zip").table
    assert messy.drop(columns="path").equals(clean.drop(columns="path"))


def test_loose_images_get_inferred_patients(tmp_path):
    for person in range(12):
        names = [f"slice ({person * 8 + index}).png" for index in range(8)]
        write_images(tmp_path / ("covid" if person < 6 else "normal"), person, names)
    data = loaded(tmp_path)
    person = data.table["path"].str.extract(r"(\d+)")[0].astype(int) // 8
    assert data.patients == "inferred"
    assert data.table["patient"].nunique() >= 10
    assert data.table["patient"].groupby(person).nunique().max() == 1


def test_a_copied_image_joins_two_ids(root):
    shutil.copy(root / "covid/person100/0.png", root / "covid/person101/copy.png")
    patients = loaded(root).table.set_index("path")["patient"]
    assert patients["covid/person101/1.png"] == patients["covid/person100/1.png"]


def test_every_unreadable_file_is_listed_at_once(root):
    broken = [root / "covid/person100/0.png", root / "normal/person1/1.png"]
    broken[0].write_bytes(broken[0].read_bytes()[:200])
    broken[1].write_bytes(b"")
    with pytest.raises(CovnetError) as caught:
        loaded(root)
    assert all(str(path) in str(caught.value) for path in broken)


def test_an_empty_class_and_a_missing_folder(root):
    (root / "flu").mkdir()
    with pytest.raises(CovnetError, match="flu holds no scans"):
        loaded(root)
    with pytest.raises(CovnetError, match="There is no folder"):
        loaded(root / "nowhere")


def test_an_edited_image_is_decoded_again(root):
    path = root / "covid/person100/0.png"
    Image.open(path).save(path, compress_level=0)
    before, stat = loaded(root).table["fingerprint"], path.stat()
    Image.open(path).rotate(90).save(path, compress_level=0)
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert (loaded(root).table["fingerprint"] != before).sum() == 1


def test_a_table_names_files_or_folders(root, caplog):
    rows = ["covid\\person100,Ill,007", "covid/person101/0.png,ill,007", "./normal/person1,NA,8"]
    (root / "labels.csv").write_text("\n".join(["Path,Label,Patient ID", *rows]))
    with caplog.at_level(logging.INFO, "covnet"):
        manifest = loaded(root, positive="ill").table
    assert manifest[["label", "patient"]].value_counts().to_dict() == {
        ("Ill", "007"): 3,
        ("NA", "8"): 2,
    }
    assert "and 18 more: It has no row with a label in the table" in caplog.text


def test_a_tables_faults_are_listed_together(root):
    rows = ["covid,covid", "normal,normal", "gone.png,covid", "covid/person100,normal", "normal,"]
    (root / "labels.csv").write_text("\n".join(["path,label", *rows]))
    with pytest.raises(
        CovnetError, match=r"(?s)gone\.png.*row 5: contradicts row 2.*row 6: the label"
    ):
        loaded(root)


def test_own_parts_are_kept_unless_they_share_a_patient(tmp_path):
    for part, first in (("train", 0), ("test", 10)):
        for person in range(first, first + 10):
            folder = tmp_path / part / ("covid" if person % 2 else "normal") / f"p{person}"
            write_images(folder, person, ["0.png"])
    data = Folder(root=str(tmp_path)).cohort
    assert ((data.table["part"] == "test") == data.table["path"].str.startswith("test")).all()
    write_images(tmp_path / "test/covid/p1", 99, ["0.png"])
    with pytest.raises(CovnetError, match="more than one set"):
        Folder(root=str(tmp_path)).setup("fit")


@pytest.mark.parametrize("column", ["PatientID", "AccessionNumber"])
def test_a_hospital_tree_is_matched_by_tag_under_pseudonyms(tmp_path, column):
    for study, person in enumerate(["MRN1", "MRN2", "MRN1"]):
        tags = {"PatientID": person, "AccessionNumber": f"A{study}"}
        write_dicom(tmp_path / f"export/{study}", phantom_hu(study), **tags)
    keys = ["MRN1", "MRN2"] if column == "PatientID" else ["A0", "A1", "A2"]
    rows = [f"{key},{'normal' if number == 1 else 'covid'}" for number, key in enumerate(keys)]
    (tmp_path / "labels.csv").write_text("\n".join([f"{column},label", *rows]))
    scans = loaded(tmp_path).table.drop_duplicates("scan")
    assert scans["patient"].tolist() == ["patient-0001", "patient-0002", "patient-0001"]
    assert scans["label"].tolist() == ["covid", "normal", "covid"]


def test_a_copied_volume_is_one_patient(tmp_path):
    for name, seed in (("covid/a", 0), ("covid/b", 0), ("normal/c", 1)):
        write_nifti(tmp_path / f"{name}.nii.gz", phantom_hu(seed))
    first, copy, other = loaded(tmp_path).table.drop_duplicates("scan")["patient"]
    assert first == copy != other


def test_a_lone_class_is_not_taken_for_a_level_from_unzipping(tmp_path):
    with pytest.raises(CovnetError, match=r"one class \(covid\)"):
        loaded(write_class_folders(tmp_path, ["covid"]))


def test_a_table_tells_apart_an_export_with_one_id_for_all(tmp_path):
    for study in range(2):
        write_dicom(tmp_path / f"s{study}", phantom_hu(study), PatientID="4711")
    (tmp_path / "labels.csv").write_text("path,label,patient\ns0,covid,a\ns1,normal,b")
    assert loaded(tmp_path).table["patient"].nunique() == 2


def test_a_table_that_is_not_used_is_pointed_out(tmp_path, caplog):
    root = write_class_folders(tmp_path / "scans")
    (root / "cohort.csv").write_text("path,label\n")
    with caplog.at_level(logging.INFO, "covnet"):
        Folder(str(root)).listing()
    assert "pass --data.labels=cohort.csv" in caplog.text
