import pandas as pd
import pytest

from covnet.columns import number
from covnet.data.tables.sheets import read_sheet


def read(tmp_path, cells, delimiter, other=""):
    table = pd.DataFrame({"path": "a", "value": cells, "other": other})
    if delimiter:
        table.to_csv(path := tmp_path / "a.csv", sep=delimiter, index=False)
    else:
        table.to_excel(path := tmp_path / "a.xlsx", index=False)
    return read_sheet(path, {"path": ["path"]})


@pytest.mark.parametrize(
    ("cells", "delimiter", "other", "right"),
    [
        (["850", "1.040", "2.000"], ";", "", [850, 1040, 2000]),
        (["850", "1.040"], "\t", "72,5", [850, 1040]),
        (["850", "1,040"], ",", "", [850, 1040]),
        (["1.040", "1.200.000"], ",", "", [1040, 1_200_000]),
        (["-1.040", "−2.300,5", "7,25"], ";", "", [-1040, -2300.5, 7.25]),
        (["1,040", "2,300.5"], ";", "", [1040, 2300.5]),
        (["1 040", "12\xa0300,5", "1'250.5"], ";", "", [1040, 12300.5, 1250.5]),
        (["1,04,000", "950"], ",", "", [104_000, 950]),
        (["1,040", "0,85"], ";", "", [1.04, 0.85]),
        (["7,350", "7,412"], ";", "72,5", [7.35, 7.412]),
        (["1.040", "0.850"], ";", "72,5", [1.04, 0.85]),
        (["1.040", "1.020", "2"], ",", "", [1.04, 1.02, 2]),
        (["850", "1.040", "12.5"], ",", "", [850, 1.04, 12.5]),
        ([850, 1.041], "", "72,5", [850, 1.041]),
        ([850, "1.040", 12.5], "", "72,5", [850, 1040, 12.5]),
    ],
)
def test_the_column_decides_what_a_separator_means(tmp_path, cells, delimiter, other, right):
    table = read(tmp_path, cells, delimiter, other)
    assert (list(map(number, table["value"])), table.attrs["ambiguous"]) == (right, {})


@pytest.mark.parametrize(
    ("cells", "delimiter", "other"),
    [
        (["1.040", "850"], ",", ""),
        (["1.040", "850"], ";", "72.5"),
        (["1.040", "850"], "", ""),
        (["1.040", "1.020"], ";", "72,5"),
        (["1.040"], ";", ""),
        (["1,040"], ";", ""),
        (["1,040", "2"], ",", ""),
        (["1.040", "2.5", "2,5"], ";", ""),
    ],
)
def test_a_number_with_two_readings_is_never_guessed(tmp_path, cells, delimiter, other):
    table = read(tmp_path, cells, delimiter, other)
    assert table["value"].tolist() == cells
    assert f"row 2: in the column 'value', the separator in {cells[0]!r}" in str(
        table.attrs["ambiguous"][2]["value"]
    )


@pytest.mark.parametrize("cells", [["0,5", "1,5"], ["14.03.2020", "1.2.840"], ["1.040", "a", "b"]])
def test_other_columns_stay_as_they_were_typed(tmp_path, cells):
    table = read(tmp_path, cells, ";")
    assert (table["value"].tolist(), table.attrs["ambiguous"]) == (cells, {})
