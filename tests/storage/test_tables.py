import csv
import errno

import pandas as pd
import pytest

from covnet import CovnetError
from covnet.storage.atomic import atomic_path
from covnet.storage.tables import read_csv, write_csv

NAMES = ["=1+1", "+x", "-x", "@x", " =x", "'=x", "'plain", "007", "NA", "a,b", "日本"]


def test_text_survives_and_is_never_a_formula(tmp_path):
    table = pd.DataFrame({"patient": NAMES, "margin": -0.1})
    write_csv(tmp_path / "t.csv", table)
    pd.testing.assert_frame_equal(read_csv(tmp_path / "t.csv"), table)
    with (tmp_path / "t.csv").open(encoding="utf-8") as file:
        rows = list(csv.reader(file))[1:]
    assert not any(name.lstrip().startswith(("=", "+", "-", "@")) for name, _ in rows)
    assert {number for _, number in rows} == {"-0.1"}


def test_a_failed_write_leaves_the_old_file(tmp_path):
    def write():
        with atomic_path(tmp_path / "f") as scratch:
            scratch.write_text("ne")
            raise OSError(errno.ENOSPC, "No space left on device")

    (tmp_path / "f").write_text("old")
    with pytest.raises(CovnetError, match="No space left"):
        write()
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_a_negative_number_in_a_column_of_text_stays_a_number(tmp_path):
    cells = ["-3", "-0.5", "-3+1", "'-3"]
    write_csv(tmp_path / "table.csv", pd.DataFrame({"z": cells}))
    assert (tmp_path / "table.csv").read_text().split() == ["z", "-3", "-0.5", "'-3+1", "''-3"]
    assert read_csv(tmp_path / "table.csv", ["z"])["z"].tolist() == cells
