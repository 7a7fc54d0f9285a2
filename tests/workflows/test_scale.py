import itertools
import logging
import os
import shutil
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import ndimage

import covnet
from covnet import CovnetError
from covnet.config.merging import read_config
from covnet.data import intake
from covnet.data.sets import Folder
from covnet.data.store.slices import SliceStore
from covnet.imaging import ReadOptions, find_scans, read_scan, read_thinned
from covnet.imaging.dicom import series
from covnet.imaging.thinning import spaced
from covnet.models import FusionNetwork
from covnet.models.fitted.svm import KernelSVM
from covnet.process import ranks
from covnet.runs import first_pass
from tests.runs import ROOT, TINY, contents, own_data, phantom_hu
from tests.scans import chest_hu, write_dicom, write_nifti

pytestmark = pytest.mark.usefixtures("empty_cache")
QUICK = TINY | {
    "model": {"branches": {"hu": {}}, "head": {"kind": "logistic"}},
    "data": {"canvas": {"size": 32}},
}


@pytest.mark.parametrize("seed", range(20))
def test_slices_lie_at_most_a_step_apart_and_cover_the_scan(seed):
    rng = np.random.default_rng(seed)
    count, spacing, step = rng.integers(1, 900), rng.uniform(0.3, 9), rng.uniform(0, 10)
    taken = spaced(int(count), spacing, step)
    assert taken.step == 1 or taken.step * spacing <= step * 1.01
    assert len(taken) >= min(count, 40)
    assert (taken.step + 1) * spacing > step or count // (taken.step + 1) < 40
    assert abs(taken[0] - (count - 1 - taken[-1])) <= 1


@pytest.mark.parametrize("write", [write_dicom, write_nifti])
def test_a_thinned_scan_is_every_fourth_slice_of_the_whole(write, tmp_path):
    write(tmp_path / "scan.nii", chest_hu((170, 16, 20)), spacing=(1.25, 9, 9))
    (source,) = find_scans(tmp_path).sources
    scan, positions = read_thinned(source, ReadOptions(), 5)
    assert positions == range(0, 170, 4)
    assert torch.equal(scan.slices, read_scan(source).slices[::4])


def test_thinning_keeps_the_note_on_a_gap_and_does_not_widen_it_into_a_fault(tmp_path):
    for file in write_dicom(tmp_path, chest_hu((230, 16, 20)), spacing=(1, 9, 9))[100:118]:
        file.unlink()
    (source,) = find_scans(tmp_path).sources
    assert read_thinned(source, ReadOptions(), 5)[0].notes == read_scan(source).notes != ()


@pytest.fixture(scope="module")
def hospital(tmp_path_factory):
    """Ten scans, of which `thin` has 80 slices that lie 2 mm apart."""
    root, rows = tmp_path_factory.mktemp("hospital"), []
    for number in range(10):
        name, depth = ("thin", 80) if number == 0 else (f"scan{number}", 3)
        hu = phantom_hu(number, diseased=number % 2 == 1, slices=depth)
        for plane in hu[: 4 * (number == 0)]:  # slices above the lungs
            plane[ndimage.binary_fill_holes(plane > -300)] = 40
        write_dicom(root / name, hu, spacing=(2, 5, 5))
        rows.append({"path": name, "label": ("normal", "covid")[number % 2], "age": 40 + number})
    pd.DataFrame(rows).to_csv(root / "labels.csv", index=False)
    return root


def train(root, folder, **overrides):
    return covnet.train(QUICK, own_data(root), overrides={"run_dir": folder, **overrides})


def slices_of_thin(run):
    return pd.read_csv(run / "split.csv").query("path == 'thin'")["slice"].tolist()


def test_training_and_prediction_take_the_same_few_slices(hospital, tmp_path, monkeypatch):
    run = train(hospital, tmp_path / "run")
    used = slices_of_thin(run)
    assert 20 < len(used) < 40
    assert set(used) <= set(range(4, 80, 2))

    seen, extract = [], FusionNetwork.extract
    monkeypatch.setattr(
        FusionNetwork, "extract", lambda self, x, *a: seen.append(len(x)) or extract(self, x, *a)
    )
    few = covnet.predict(run, hospital / "thin", precision="32-true")
    assert sum(seen) == len(used)
    every = covnet.predict(run, hospital / "thin", all_slices=True, precision="32-true")
    assert few.slices["slice"].tolist() == list(range(80))
    assert few.slices.dropna()["slice"].tolist() == used
    assert every.slices["p_covid"].notna().all()
    pd.testing.assert_frame_equal(every.slices.query("pooled"), few.slices.query("pooled"))
    pd.testing.assert_frame_equal(every.scans, few.scans)


def test_a_step_of_zero_takes_every_slice_and_stays_with_the_model(hospital, tmp_path):
    run = train(hospital, tmp_path, **{"data.slice_step": 0, "data.open_lungs": "lung_area"})
    assert len(used := slices_of_thin(run)) > 50
    assert covnet.predict(run, hospital / "thin").slices.query("pooled")["slice"].tolist() == used


def test_a_run_of_format_1_keeps_taking_every_slice(tmp_path):
    stored = ROOT / "tests/fixtures/format-1"
    assert covnet.load(stored / "run").intake.slice_step == 0
    run = shutil.copytree(stored / "run", tmp_path / "run")
    covnet.resume(run, {"data.root": stored / "scans", "trainer.max_epochs": 4})
    assert covnet.load(run / "last.ckpt").intake.slice_step == 0
    assert read_config(run / "config.yaml")["data"]["slice_step"] == 0


@pytest.fixture
def as_long(monkeypatch):
    """Treat ten scans as a large dataset."""
    monkeypatch.setattr(intake, "_LONG_EFFORT", 100)
    monkeypatch.setattr(first_pass, "_FIRST_EFFORT", 100)


@pytest.mark.usefixtures("as_long")
def test_workers_and_the_first_pass_change_no_result(hospital, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("COVNET_WORKERS", "2")
    monkeypatch.setattr(series, "_FILES_PER_BATCH", 20)
    with caplog.at_level(logging.INFO, "covnet"):
        shared = train(hospital, tmp_path / "shared")
    assert "Preparing 10 scans will take about" in caplog.messages[0]
    predicted = covnet.predict(shared, hospital / "labels.csv").slices
    monkeypatch.setenv("COVNET_WORKERS", "0")
    monkeypatch.setenv("COVNET_CACHE", str(tmp_path / "other"))
    monkeypatch.setattr(intake, "_LONG_EFFORT", 10**6)
    alone = train(hospital, tmp_path / "alone")
    for name in ("split.csv", "predictions.csv"):
        assert (shared / name).read_text() == (alone / name).read_text()
    pd.testing.assert_frame_equal(covnet.predict(alone, hospital / "labels.csv").slices, predicted)
    names = ({p.name for p in contents(tmp_path / cache)} for cache in ("cache", "other"))
    assert next(names) == next(names)  # nothing was computed in vain


@pytest.mark.usefixtures("as_long")
@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"data.folds": 6}, "Too few patients"),
        ({"data.group": "site"}, "site"),
        ({"report.subgroups": ["sex"]}, "sex"),
        ({"model.branches.clinical.columns": ["weight"]}, "weight"),
        ({"model.branches.hu": {"region": "lungs", "mask": "given"}}, "no mask"),
        ({}, "damaged"),
    ],
)
def test_what_headers_show_is_refused_before_any_pixel(
    overrides, message, hospital, tmp_path, monkeypatch
):
    root = shutil.copytree(hospital, tmp_path / "scans")
    if not overrides:
        os.truncate(root / "scan7/001.dcm", 2000)
    monkeypatch.setattr(SliceStore, "_decode", lambda *_: pytest.fail("pixels were read"))
    with pytest.raises(CovnetError, match=message):
        train(root, tmp_path / "run", **overrides)


@pytest.mark.usefixtures("as_long")
@pytest.mark.parametrize("limit", ["COVNET_CACHE_GB", "svm head"])
def test_what_will_not_fit_is_refused_after_the_first_scans(limit, hospital, tmp_path, monkeypatch):
    decoded, decode = [], SliceStore._decode
    monkeypatch.setattr(
        SliceStore, "_decode", lambda s, item: decoded.append(item) or decode(s, item)
    )
    if limit == "svm head":
        monkeypatch.setattr(KernelSVM, "max_examples", 10)
    else:
        monkeypatch.setenv("COVNET_CACHE_GB", "1e-4")
    with pytest.raises(CovnetError, match=limit):
        train(hospital, tmp_path / "run", **{"model.head.kind": "svm"})
    assert len(decoded) == 2


def test_each_header_is_read_once_for_a_table_of_paths(hospital, monkeypatch):
    files, read = [], series.read_headers
    monkeypatch.setattr(series, "read_headers", lambda file: files.append(file) or read(file))
    assert len(Folder(str(hospital)).listing().items) == 10
    assert sorted(files) == sorted(hospital.rglob("*.dcm"))


def test_long_work_logs_one_estimate_and_the_work_inside_it_none(monkeypatch, caplog):
    clock = itertools.count(step=4)
    monkeypatch.setattr(ranks, "time", SimpleNamespace(monotonic=lambda: next(clock)))
    with caplog.at_level(logging.INFO, "covnet"):
        for number in ranks.progress(range(300), "Outer", "step"):
            if number == 100:
                list(ranks.progress(range(300), "Inner", "step"))
    assert caplog.messages == ["Outer: about 20 min more."]
