"""Reading processes that are killed, and scans that do not fit into memory."""

import multiprocessing
import os
import signal

import numpy as np
import pandas as pd
import pytest
import torch

import covnet
from covnet import CovnetError
from covnet.cli import main
from covnet.data import intake
from covnet.process import workers
from covnet.runs import first_pass
from tests.runs import QUICKEST, own_data, phantom_hu, write_images
from tests.scans import write_nifti

pytestmark = pytest.mark.usefixtures("empty_cache")


@pytest.fixture(scope="module")
def scans(tmp_path_factory):
    root = tmp_path_factory.mktemp("scans")
    for number in range(10):
        hu = phantom_hu(number, diseased=number >= 5, slices=3)
        write_nifti(root / ("covid", "normal")[number < 5] / f"scan{number}.nii", hu)
    return root


def die(how=signal.SIGKILL):
    assert multiprocessing.parent_process(), "the main process would have died"
    os.kill(os.getpid(), how)


@pytest.fixture
def on_reading(monkeypatch):
    """Let something happen when the file of some name is read."""

    def plant(name, event, processes=2):
        def read(source, *args, original=intake.read_thinned):
            if source.path.stem == name:
                event()
            return original(source, *args)

        monkeypatch.setattr(intake, "read_thinned", read)
        monkeypatch.setenv("COVNET_WORKERS", str(processes))

    return plant


@pytest.mark.parametrize("processes", [1, 3])
@pytest.mark.parametrize("command", ["predict", "segment", "features"])
def test_a_scan_that_kills_its_reader_costs_no_other_answer(
    command, processes, scans, trained, on_reading, tmp_path, capsys
):
    on_reading("scan2", die, processes)
    run, out, table = trained, tmp_path / "out.csv", tmp_path / "out.csv"
    if command == "segment":
        run, out, table = "builtin", tmp_path / "out", tmp_path / "out/scans.csv"
    assert main([command, str(run), str(scans / "normal"), f"--out={out}"]) == 1
    expected = [str(scans / f"normal/scan{number}.nii") for number in (0, 1, 3, 4)]
    assert pd.read_csv(table)["path"].unique().tolist() == expected
    error = capsys.readouterr().err
    assert "1 input(s)" in error
    assert "scan2.nii: The process that read it was killed" in error


def test_an_image_that_crashes_its_reader_costs_no_other_answer(trained, on_reading, tmp_path):
    write_images(tmp_path / "in", 0, [f"{number}.png" for number in range(4)])
    on_reading("1", lambda: die(signal.SIGTERM))
    found = covnet.predict(trained, tmp_path / "in")
    assert (len(found.scans), len(found.failures)) == (3, 1)
    assert "1.png: The process that read it crashed" in found.failures[0]


def test_a_reader_that_is_killed_once_costs_nothing(scans, trained, on_reading, tmp_path):
    def once():
        if not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            die()

    expected = covnet.predict(trained, scans)
    on_reading("scan6", once)
    found = covnet.predict(trained, scans)
    assert (tmp_path / "died").exists()
    assert not found.failures
    pd.testing.assert_frame_equal(found.slices, expected.slices)


@pytest.mark.parametrize(
    ("event", "processes", "is_long"),
    [
        (die, 1, False),
        (die, 2, True),
        (lambda: np.empty(2**60, np.uint8), 0, False),
        (lambda: torch.empty(2**60, dtype=torch.uint8), 2, False),
        (lambda: torch.empty(2**60, dtype=torch.uint8), 0, True),
    ],
)
def test_training_names_the_scan_that_needs_too_much_memory(
    event, processes, is_long, scans, on_reading, tmp_path, monkeypatch
):
    on_reading("scan7", event, processes)
    if is_long:
        monkeypatch.setattr(intake, "_LONG_EFFORT", 100)
        monkeypatch.setattr(first_pass, "_FIRST_EFFORT", 100)
    for _ in range(2):  # the second time, the cache has the other scans
        with pytest.raises(CovnetError, match=r"(?s)^1 file.*scan7\.nii: .*more memory"):
            covnet.train(QUICKEST, own_data(scans), overrides={"run_dir": tmp_path / "run"})


def test_a_volume_that_cannot_be_mapped_is_not_called_damaged(scans, trained, monkeypatch):
    def no_memory(*_, **__):
        raise OSError(12, "Cannot allocate memory")

    monkeypatch.setattr("covnet.imaging.volumes.nifti.apply_read_scaling", no_memory)
    (failure,) = covnet.predict(trained, scans / "normal/scan0.nii").failures
    assert "not enough memory" in failure


def test_a_worker_that_is_killed_in_the_middle_of_a_result_is_replaced(monkeypatch):
    class Fatal:
        def __reduce__(self):
            die()

    def job(number):
        return [bytes(2**22), Fatal() if number == 4 else (number, os.getpid())]

    monkeypatch.setenv("COVNET_WORKERS", "2")
    results = workers.mapped(job, range(9), lambda *_: [None, ("lost", 0)], at_most=9)
    numbers, processes = zip(*(result[1] for result in results), strict=True)
    assert numbers == (0, 1, 2, 3, "lost", 5, 6, 7, 8)
    assert os.getpid() not in processes
    assert not multiprocessing.active_children()


def test_a_full_cache_is_not_blamed_on_a_scan(scans, tmp_path, monkeypatch):
    monkeypatch.setenv("COVNET_WORKERS", "2")
    monkeypatch.setenv("COVNET_CACHE_GB", "2e-5")
    with pytest.raises(CovnetError, match=r"^This run needs"):
        covnet.train(QUICKEST, own_data(scans), overrides={"run_dir": tmp_path / "run"})
