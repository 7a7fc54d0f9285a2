import pandas as pd
import pytest

from covnet import CovnetError
from covnet.data.classes import match_classes, order_classes
from covnet.data.sheets import read_sheet

COLUMNS = {"path": ["path", "file"], "label": ["label"], "patient": ["patient", "patient id"]}
CLEAN = "path,label,patient\na.png,NA,007\nb.png,covid,8\n"
ROWS = [["a.png", "NA", "007"], ["b.png", "covid", "8"]]


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        "sep=;\n" + CLEAN.replace(",", ";"),
        CLEAN.replace(",", " , "),
        CLEAN.replace("\n", "\n,,\n\n"),
        CLEAN.replace("\n", ",,\n"),
        CLEAN.replace("path,label,patient", "File,LABEL,Patient_ID"),
        "Labels, March\n\n" + CLEAN,
    ],
)
def test_tables_read_like_the_clean_one(tmp_path, text):
    (tmp_path / "t.csv").write_bytes(text.encode())
    assert read_sheet(tmp_path / "t.csv", COLUMNS).to_numpy().tolist() == ROWS


def test_a_workbook_reads_like_the_clean_one(tmp_path):
    cells = [["Labels", "", ""], ["", "", ""], list(COLUMNS), ROWS[0], ["b.png", "covid", 8]]
    pd.DataFrame(cells).to_excel(tmp_path / "t.xlsx", header=False, index=False)
    table = read_sheet(tmp_path / "t.xlsx", COLUMNS)
    assert table.to_numpy().tolist() == ROWS
    assert list(table.index) == [4, 5]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"a.png,covid,1\n", "no header row"),
        (b"path,file,label,patient\n", "could each be the path"),
        (CLEAN.encode() + b"c,d.png,covid,9\n", "row 4 has more cells"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
    ],
)
def test_ambiguous_tables_name_the_cause(tmp_path, content, message):
    (tmp_path / "t.csv").write_bytes(content)
    with pytest.raises(CovnetError, match=message):
        read_sheet(tmp_path / "t.csv", COLUMNS)


@pytest.mark.parametrize(
    ("negative", "positive"),
    [("non-COVID", "COVID"), ("normal", "flu"), ("0", "1"), ("no_tumour", "tumour")],
)
def test_names_settle_the_positive_class(negative, positive):
    assert order_classes([positive, negative], None) == [negative, positive]


def test_names_that_do_not_settle_it():
    with pytest.raises(CovnetError, match=r"--data\.positive"):
        order_classes(["mild", "severe"], None)
    assert order_classes(["mild", "severe"], "MILD") == ["severe", "mild"]


def test_classes_are_matched_by_name():
    assert match_classes(["NonCOVID"], ["non-covid", "covid"]) == {"NonCOVID": "non-covid"}
    with pytest.raises(CovnetError, match="no class named flu"):
        match_classes(["flu"], ["non-covid", "covid"])
