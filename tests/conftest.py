import gc
import hashlib
import os
from pathlib import Path

import pytest
import torch

import covnet
from covnet import registry
from covnet.data import intake
from covnet.process import memory
from tests.runs import FULL_REPORT, TINY, TINY_UNET


def pytest_configure():
    # No test reaches a model hub or W&B, and parallel workers do not fight over the cores.
    os.environ.update(HF_HUB_OFFLINE="1", WANDB_MODE="disabled", OMP_NUM_THREADS="1")
    os.environ.update(COVNET_WORKERS="0")
    torch.set_num_threads(1)
    # The tests own their process, so they treat its memory much as the program does.
    gc.set_threshold(50_000)
    memory.keep_freed(memory.SMALL_BLOCKS)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("COVNET_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session", autouse=True)
def _no_wait_for_the_disk():
    """A run flushes some 25 files so that they survive a power cut, which no test can cause."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", lambda descriptor: None)
        yield


@pytest.fixture(scope="session", autouse=True)
def _screen_each_image_once():
    """Many tests write the same phantoms into new folders, where the cache does not know them."""
    screen, verdicts = intake._screened, {}

    def screen_once(scan, survey):
        if scan.kind != "image":
            return screen(scan, survey)
        pixels = hashlib.sha256(survey.slices.numpy().tobytes()).digest()
        if (key := (pixels, survey.slices.shape, scan.spacing, survey.weights)) not in verdicts:
            verdicts[key] = screen(scan, survey)
        reason, cautions = verdicts[key]
        return reason, list(cautions)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(intake, "_screened", screen_once)
        yield


@pytest.fixture(autouse=True)
def _seeded():
    """A test draws the same numbers, whichever tests ran before it."""
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _undo_trainer_globals():
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture(autouse=True)
def _undo_registrations(monkeypatch):
    monkeypatch.setattr(registry, "_registered", {kind: {} for kind in registry._registered})


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("COVNET_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(scope="session")
def real_data():
    """The folder of real CT data; tests that ask for it skip without COVNET_DATA."""
    folder = os.environ.get("COVNET_DATA")
    if not folder:
        pytest.skip("needs real data: set COVNET_DATA")
    return Path(folder).resolve()


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """A finished classification run. Copy it before changing it."""
    return covnet.train(TINY, FULL_REPORT, overrides={"run_dir": tmp_path_factory.mktemp("run")})


@pytest.fixture(scope="session")
def trained_unet(tmp_path_factory):
    """A U-Net that has learnt to find the phantoms' lungs."""
    settings = {"run_dir": tmp_path_factory.mktemp("unet"), "trainer.max_epochs": 24}
    return covnet.train(TINY_UNET, overrides=settings)
