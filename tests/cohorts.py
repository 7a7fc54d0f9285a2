"""Untidy cohorts in a table, and a model over one of its columns that fits in a moment."""

from functools import cache

import pandas as pd
from PIL import Image

import covnet
from covnet.data.phantom import draw_patient
from tests.runs import QUICKEST, own_data

MARKER = QUICKEST | {
    "model": {"branches": {"marker": {"columns": ["marker"]}}, "head": {"kind": "logistic"}}
}


@cache
def _image(number):
    return draw_patient([3000, number], diseased=False, slices=1, size=64).slices[0]


def mediastinal(pixels):
    return (((pixels / 255 * 1500 - 1190) / 400).clip(0, 1) * 255).round().astype("u1")


def write_cohort(root, rows, first_image=0):
    """Write a table, and an image of its own for each row. Rows with a `visit` share a folder."""
    table = pd.DataFrame(rows)
    folders = table["patient"] + "/" + table.pop("visit") + "/" if "visit" in table else ""
    table["path"] = folders + table.index.astype(str) + ".png"
    for number, path in table["path"].items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(_image(first_image + number)).save(root / path)
    table.to_csv(root / "labels.csv", index=False)
    return root


def crossval(root, run, *changes, **data):
    return covnet.crossval(MARKER, own_data(root, **data), *changes, overrides={"run_dir": run})
