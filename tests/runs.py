"""Small settings and generated datasets for tests that train."""

import json
import sys
from pathlib import Path

import pandas as pd
import torch
import yaml
from PIL import Image

import covnet
import covnet.models
from covnet import registry
from covnet.data.phantom import draw_patient

ROOT = Path(__file__).parents[1]
COVNET = [sys.executable, "-m", "covnet"]
TINY = {
    "model": {
        "backbone": {"name": "test_resnet", "pretrained": False},
        "branches": {"hu": {}},
        "head": {"hidden": [8]},
        "augmentation": {},
    },
    # Three test patients with three slices each: a test part of odd size.
    "data": {"name": "phantoms", "people": 15, "depth": 3, "canvas": {"size": 48}, "batch_size": 7},
    "trainer": {"max_epochs": 2, "accelerator": "cpu", "precision": "32-true"},
    "report": {"audit": False, "errors": 0},
}
QUICKEST = TINY | {
    "model": {"branches": {"hu": {}}, "head": {"kind": "knn"}},
    "data": {"canvas": {"size": 32}},
}
FITTED_HEADS = {name: kind for name, kind in registry.parts("head").items() if name != "fc"}
FULL_REPORT = {"report": {"audit": True, "errors": 3}}
TINY_UNET = {
    "task": "segmentation",
    "model": {"unet": {"depth": 2, "width": 8}, "augment": False, "optimizer": {"lr": 1e-2}},
    "data": {**TINY["data"], "canvas": {"size": 32}, "batch_size": 4},
    "trainer": {**TINY["trainer"], "max_epochs": 8},
}


def as_file(config, folder):
    path = Path(folder) / "tiny.yaml"
    path.write_text(yaml.safe_dump(config))
    return str(path)


def own_data(root, **settings):
    """The overlay for a user's folder."""
    return {"data": {"name": "folder", "root": str(root), **settings}}


def write_images(folder, seed, names, *, diseased=False, size=64):
    """Write one drawn patient's slices under the given file names."""
    folder.mkdir(parents=True, exist_ok=True)
    phantom = draw_patient([1000, seed], diseased=diseased, slices=len(names), size=size)
    for name, pixels in zip(names, phantom.slices, strict=True):
        Image.fromarray(pixels).save(folder / name)


def write_class_folders(root, classes=("normal", "covid"), patients=6, size=64):
    """Write root/class/patient/N.png."""
    for number, name in enumerate(classes):
        for patient in range(number * 100, number * 100 + patients):
            folder = root / name / f"person{patient}"
            write_images(folder, patient, ["0.png", "1.png"], diseased=number > 0, size=size)
    return root


def write_built_in_sets(folder):
    for number in range(12):
        name = ("COVID", "non-COVID")[number // 6]
        write_images(
            folder / "sars-cov-2" / name, 200 + number, [f"{number}{n}.png" for n in range(8)]
        )
    for number in range(24):
        name = ("NORMAL", "PANLOBLER", "PARASEPTAL", "SENTROASinER")[number // 6]
        write_images(
            folder / "emphysema" / name, 400 + number, [f"{number}{n}.png" for n in range(4)]
        )
    root, rows = folder / "covid-ct", []
    for number, group in enumerate(["COVID", "NonCOVID"]):
        (root / "Data-split" / group).mkdir(parents=True)
        for seed, part in enumerate(["train", "val", "test"], 300 + 3 * number):
            write_images(root / f"Images-processed/CT_{group}", seed, [f"{seed}.png"])
            (root / f"Data-split/{group}/{part}CT_{group}.txt").write_text(f"{seed}.png")
            rows.append({"File name": f"{seed}.png", "Patient ID": seed})
    pd.DataFrame(rows).to_excel(root / "COVID-CT-MetaInfo.xlsx")
    pd.DataFrame(rows).to_csv(root / "NonCOVID-CT-MetaInfo.csv")


def phantom_hu(seed, *, diseased=False, slices=6, size=64):
    """A drawn patient in Hounsfield units."""
    levels = draw_patient([2000, seed], diseased=diseased, slices=slices, size=size).slices
    return (levels / 255 * 1500 - 1250).round().astype("int16")


def split_of(root, folder, **settings):
    """The split that training draws for a user's folder, a row for each file."""
    overrides = {"run_dir": folder, "test": False}
    run = covnet.train(QUICKEST, own_data(root, **settings), overrides=overrides)
    return pd.read_csv(run / "split.csv", dtype=str, keep_default_na=False).drop_duplicates("path")


def metrics_of(run):
    return json.loads((run / "metrics.json").read_text())


def weights_of(path):
    return torch.load(path, weights_only=True)["state_dict"]


def assert_same_weights(first, second):
    torch.testing.assert_close(weights_of(first), weights_of(second), rtol=0, atol=0)


def contents(folder):
    """Every file's bytes, to show that nothing was written or that a text is nowhere."""
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != ".lock")
    return {path: path.read_bytes() for path in files}
