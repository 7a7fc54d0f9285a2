import shutil

import pandas as pd
import pytest
from PIL import Image, ImageEnhance

import covnet
from covnet.cli import main
from tests.runs import own_data, write_class_folders

SMALL = {"data.canvas.size": 64}


def flagged(audit):
    return {finding["check"] for finding in audit.findings if finding["flagged"]}


def test_clean_data_raises_no_flag():
    found = covnet.audit("demo.yaml", overrides={"data.people": 40, "data.depth": 3})
    assert found.duplicates.empty
    assert not flagged(found), found.shortcuts


def test_copies_are_found_however_they_were_saved(tmp_path):
    root = write_class_folders(tmp_path / "scans", size=128)
    target = root / "covid/person100"
    changes = {
        "same.png": lambda image: image.convert("RGB"),
        "larger.png": lambda image: image.resize((150, 140), Image.Resampling.BICUBIC),
        "brighter.png": lambda image: ImageEnhance.Brightness(image).enhance(1.12),
        "cropped.png": lambda image: image.crop((3, 1, 126, 125)),
        "=packed.jpg": lambda image: image,
    }
    for number, (name, change) in enumerate(changes.items()):
        change(Image.open(root / f"normal/person{number}/0.png")).save(target / name)
    found = covnet.audit(own_data(root), out=tmp_path / "out")
    pairs = pd.read_csv(tmp_path / "out/duplicates.csv")
    assert set(zip(pairs["path"], pairs["other_path"], pairs["kind"], strict=True)) == {
        (f"covid/person100/{name}", f"normal/person{number}/0.png", "near" if number else "exact")
        for number, name in enumerate(changes)
    }
    assert "Conflicting labels" in flagged(found)


@pytest.mark.parametrize(
    ("shortcut", "change"),
    [
        ("image size", lambda image: image.resize((70, 70))),
        ("file format", lambda image: image.convert("RGB")),
        ("grey histogram", lambda image: image.point(lambda grey: grey // 2)),
        ("the slice with its lungs blanked", lambda p: p.paste(255, (0, 0, 6, 6)) or p),
    ],
)
def test_a_planted_shortcut_is_flagged(shortcut, change, tmp_path):
    root = write_class_folders(tmp_path, patients=10)
    for path in root.glob("covid/*/*.png"):
        change(Image.open(path).copy()).save(path)
    found = covnet.audit(own_data(root), SMALL)
    assert found.shortcuts[shortcut]["value"] > 0.95
    assert f"The label from {shortcut}" in flagged(found)


def test_a_split_that_training_refuses_is_audited(tmp_path, capsys):
    write_class_folders(tmp_path / "scans/train", ("mild", "severe"))
    for name in ("mild/person0", "mild/person1", "severe/person100", "severe/person101"):
        shutil.copytree(tmp_path / "scans/train" / name, tmp_path / "scans/test" / name)
    settings = ["-c", "data/folder.yaml", f"--data.root={tmp_path}/scans", f"--out={tmp_path}/out"]
    assert main(["audit", *settings]) == 0
    shown = capsys.readouterr().out
    assert "! Patients in two sets: 4 of 12" in shown
    assert "! Copies in two sets: 8 pair(s)" in shown


@pytest.mark.parametrize(("classes", "reason"), [(["a"], "one class"), (["a", "b"], "fewer than")])
def test_too_little_data_says_why(classes, reason, tmp_path):
    write_class_folders(tmp_path, classes, patients=2)
    (tmp_path / "labels.csv").write_text("path,label\n" + "".join(f"{c},{c}\n" for c in classes))
    found = covnet.audit(own_data(tmp_path), SMALL)
    assert all(reason in figure["reason"] for figure in found.shortcuts.values())
    assert "Too few patients" in found.findings[0]["text"]


def test_covid_cts_images_under_both_labels(real_data):
    pairs = covnet.audit("data/covid_ct.yaml").duplicates
    pairs = pairs[pairs["label"] != pairs["other_label"]]
    names = {
        tuple(path.split("/")[-1] for path in pair)
        for pair in pairs[["path", "other_path"]].to_numpy()
    }
    assert names >= {("kjr-21-e24-p5-29.png", "71%0.jpg"), ("kjr-21-e24-p5-31.png", "71%1.jpg")}


def test_sars_cov_2s_published_split_shares_patients(real_data):
    published = covnet.audit("vgg16_hu.yaml", overrides={"data.protocol": "published"})
    assert "Patients in two sets" in flagged(published)
    assert "Patients in two sets" not in flagged(covnet.audit("vgg16_hu.yaml"))
