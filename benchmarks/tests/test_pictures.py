import re

from benchmarks import pictures


def test_the_picture_of_the_gains_shows_the_stored_table(tmp_path, monkeypatch):
    committed = (pictures.FOLDER / "gains.svg").read_text(encoding="utf-8")
    monkeypatch.setattr(pictures, "FOLDER", tmp_path)
    pictures.draw_gains()
    expected = [f"{row[1]} → {row[2]}" for row in pictures.gain_rows()]
    for picture in (committed, (tmp_path / "gains.svg").read_text(encoding="utf-8")):
        assert re.findall(r"\d\.\d+ → \d\.\d+", picture) == expected


def test_the_curve_of_adaptation_shows_the_stored_table(tmp_path, monkeypatch):
    committed = (pictures.FOLDER / "adaptation.svg").read_text(encoding="utf-8")
    monkeypatch.setattr(pictures, "FOLDER", tmp_path)
    pictures.draw_adaptation()
    drawn = (tmp_path / "adaptation.svg").read_text(encoding="utf-8")
    assert re.findall(r">(0\.\d+)<", drawn) == re.findall(r">(0\.\d+)<", committed) != []
