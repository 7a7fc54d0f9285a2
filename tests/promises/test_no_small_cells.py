"""Nothing that is safe to send tells of fewer than five patients with some value of a column.

Torshavn has three patients. It is a hospital that is left out, a subgroup, or an input of the
model. No file that is safe to send may name it, or give its size or results, even by subtraction.
"""

import re

import numpy as np
import pandas as pd
import pytest

import covnet
from tests.cohorts import MARKER, write_cohort
from tests.runs import metrics_of, own_data

SIZES = {"North": 20, "Torshavn": 3, "West": 20}
BY_HOSPITAL = {"data.group": "hospital"}
SUBGROUP = {"report.subgroups": ["hospital"]}
SIZE = r"\b3 (?:test )?(?:patients|scans|slices)|<td>3</td>|Test,3,|Held out,3,|only [12] of"
AS_INPUT = {"model.branches.marker.columns": ["marker", "hospital"]}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    rng, hospitals = np.random.default_rng(0), np.repeat(list(SIZES), list(SIZES.values()))
    rows = [
        {
            "patient": f"MRN{7000 + n}",
            "label": ("normal", "covid")[n % 2],
            "hospital": hospital,
            "marker": round(rng.normal(0.5 * (n % 2)), 2),
        }
        for n, hospital in enumerate(hospitals)
    ]
    return own_data(write_cohort(tmp_path_factory.mktemp("in"), rows), folds=2)


@pytest.fixture(scope="module")
def out(data, tmp_path_factory):
    """A folder with the results of each command, and the model cards."""
    out = tmp_path_factory.mktemp("out")

    def run(command, name, *changes, **options):
        command(MARKER, data, *changes, overrides={"run_dir": out / name}, **options)

    run(covnet.crossval, "by hospital", BY_HOSPITAL, SUBGROUP, {"report.audit": True})
    run(covnet.crossval, "subgroup and input", SUBGROUP, AS_INPUT)
    run(covnet.train, "one hospital", BY_HOSPITAL, SUBGROUP, {"data.fold": 1})
    run(covnet.train, "untested", BY_HOSPITAL, {"data.fold": 1, "test": False})
    variants = {"a": None, "b": {"model.head.l2": 1}}
    run(covnet.ablate, "ablation", BY_HOSPITAL, variants=variants)
    for name in ("by hospital", "one hospital"):
        covnet.evaluate(out / name, out=out / f"{name}, evaluated")
    covnet.evaluate(out / "by hospital/fold-2", out=out / "partner, evaluated")
    for name in ("by hospital", "one hospital", "subgroup and input"):
        covnet.export(out / name, out / f"{name}, exported", skip_onnx=True)
    return out


def safe_to_send(folder):
    patterns = ("report.html", "paper/*", "README.md", "ablation.csv", "ablation.tex")
    paths = [path for pattern in patterns for path in folder.rglob(pattern)]
    return {path: path.read_text(encoding="utf-8") for path in paths}


def test_no_file_names_the_hospital_or_gives_its_size(out):
    texts = safe_to_send(out)
    assert {path.relative_to(out).parts[0] for path in texts} == {p.name for p in out.iterdir()}
    for path, text in texts.items():
        assert "torshavn" not in text.lower(), path
        assert not re.findall(SIZE, text), path


@pytest.mark.parametrize("name", ["by hospital", "by hospital, evaluated", "subgroup and input"])
def test_subtraction_leaves_a_large_group(name, out):
    """Whatever is told of the other hospitals, what remains of each class is five or more."""
    results = pd.read_csv(out / name / "paper/results.csv").dropna(subset="value")
    told = {h for h in SIZES if results["of"].str.fullmatch(f"(group|hospital:) {h}").any()}
    assert told == {"North"}


@pytest.mark.parametrize(
    "name",
    [
        *("one hospital", "one hospital, evaluated", "one hospital, exported"),
        *("by hospital/fold-1", "by hospital/fold-2", "partner, evaluated"),
    ],
)
def test_a_run_on_a_hidden_hospital_shows_no_result(name, out):
    """West is hidden too. Its results would otherwise give Torshavn's by subtraction."""
    texts = safe_to_send(out / name)
    assert not [path for path in texts if path.suffix == ".svg"]
    for path, text in texts.items():
        without_audit = re.sub(r'(?s)<dl class="findings">.*?</dl>', "", text)
        assert not re.search(r"\(\d\.\d{3}–|Training used|\bTest\b[,<]|called ", without_audit), (
            path
        )
        if path.name == "results.csv":
            assert pd.read_csv(path)["value"].isna().all()


def test_the_owner_and_the_large_hospitals_keep_their_results(out):
    assert metrics_of(out / "one hospital")["patient"]["accuracy"]["value"] is not None
    metrics = metrics_of(out / "by hospital")
    assert [fold["group"] for fold in metrics["folds"]] == list(SIZES)
    assert metrics["by_group"]["North"]["patient"] == metrics["folds"][0]["patient"]
    assert "On 20 test patients" in (out / "by hospital/fold-0/report.html").read_text("utf-8")
