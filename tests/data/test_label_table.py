import unicodedata

import pandas as pd
import pytest

from covnet import CovnetError
from covnet.data.items import Finder
from covnet.data.sets.folder import Folder
from covnet.data.tables.labels import LabelTable
from covnet.data.tables.sheets import read_sheet
from covnet.imaging.dicom import series
from tests.runs import phantom_hu, write_images
from tests.scans import write_dicom

ROWS = [
    ["path", "label", "patient", "split"],
    ["Ward/a.png", "NA", "007", "train"],
    ["Ward/Zoë.png", "covid", "p8", "test"],
    ["Ward/c.png", "covid", "1e3", "val"],
]
CLEAN = "".join(",".join(row) + "\n" for row in ROWS)
FORMS = {
    "clean": CLEAN,
    "byte-order mark": "\ufeff" + CLEAN,
    "Windows line ends": CLEAN.replace("\n", "\r\n"),
    "semicolons": CLEAN.replace(",", ";"),
    "semicolons, announced": "sep=;\n" + CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "case of headings": CLEAN.replace("path,label,patient,split", "File,LABEL,Patient_ID,Split"),
    "case of paths": CLEAN.replace("Ward", "WARD").replace("a.png", "A.PNG"),
    "case of labels and parts": CLEAN.replace("covid,1e3,val", "COVID,1e3,Validation"),
    "case of a repeated patient": CLEAN + "Ward/Zoë.png,covid,P8,test\n",
    "accents from macOS": unicodedata.normalize("NFD", CLEAN),
    "stray spaces": CLEAN.replace(",", " , "),
    "empty rows": CLEAN.replace("\n", "\n,,\n\n"),
    "empty columns": CLEAN.replace("\n", ",,\n"),
    "title": "Labels, March\n\n" + CLEAN,
    "backslashes": CLEAN.replace("/", "\\"),
}
EXPECTED = sorted(tuple(row) for row in ROWS[1:])


@pytest.fixture
def root(tmp_path):
    write_images(tmp_path / "Ward", 0, ["a.png", "Zoë.png", "c.png"])
    return tmp_path


def listed(root):
    found = Folder(root=str(root)).listing()
    items, faults = found.items, found.faults
    rows = [(i.source.path.relative_to(root).as_posix(), i.label, i.patient, i.part) for i in items]
    return sorted(rows), faults


@pytest.mark.parametrize("form", FORMS)
def test_a_table_reads_like_the_clean_one(root, form):
    (root / "labels.csv").write_bytes(FORMS[form].encode())
    assert listed(root) == (EXPECTED, [])


def test_a_workbook_reads_like_the_clean_one(root):
    pd.DataFrame([["Labels", "", "", ""], [""] * 4, *ROWS]).to_excel(
        root / "labels.xlsx", header=False, index=False
    )
    assert listed(root) == (EXPECTED, [])


@pytest.mark.parametrize(
    ("row", "fault"),
    [
        ("Ward/gone.png,covid,9,val", "gone.png"),
        ("Ward/a.png,covid,007,train", "contradicts row 2"),
        ("Ward/a.png,,007,train", "the label is empty"),
        ("Ward/a.png,NA,007,later", "'later' is not train, val or test"),
    ],
)
def test_a_faulty_row_is_named(root, row, fault):
    (root / "labels.csv").write_bytes((CLEAN + row).encode())
    first, *_ = listed(root)[1]
    assert ("row 5" in first, fault in first) == (True, True)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"a.png,covid,1\n", "no header row"),
        (b"path,file,label,patient\n", "row 1: .* could each be the path"),
        (CLEAN.encode() + b"c,d.png,covid,9,val\n", "row 5 has more cells"),
    ],
)
def test_an_ambiguous_table_names_the_cause(root, content, message):
    (root / "labels.csv").write_bytes(content)
    with pytest.raises(CovnetError, match=message):
        listed(root)


def test_a_row_for_each_dicom_file_puts_each_series_together_once(tmp_path, monkeypatch):
    for number in range(4):
        write_dicom(tmp_path / f"{number}", phantom_hu(number), PatientID=f"MRN7{number}")
        for file in (tmp_path / f"{number}").iterdir():
            (tmp_path / "all").mkdir(exist_ok=True)
            file.rename(tmp_path / "all" / f"{number}_{file.name}")
    rows = [f"all/{file.name},{'ab'[int(file.name[0]) % 2]}" for file in tmp_path.glob("all/*")]
    (tmp_path / "labels.csv").write_text("\n".join(["path,label", *rows]))
    stack, calls = series.stack_slices, []
    monkeypatch.setattr(series, "stack_slices", lambda *given: calls.append(1) or stack(*given))
    assert len(LabelTable(tmp_path / "labels.csv").items(tmp_path, Finder())) == 4
    assert (len(rows), len(calls)) == (24, 8)  # once for the tree, and once for the rows


def test_padding_with_nul_makes_no_second_class(tmp_path):
    (path := tmp_path / "a.csv").write_text("path,label\na,normal\0\0\nb,normal\n")
    assert read_sheet(path, {"label": ["label"]})["label"].tolist() == ["normal"] * 2
