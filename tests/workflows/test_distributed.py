import os
import subprocess
import sys

import pandas as pd
import pytest
import torch

import covnet
from tests.runs import COVNET, ROOT, TINY, as_file, metrics_of, weights_of

pytestmark = pytest.mark.skipif(os.cpu_count() < 2, reason="needs two cores")


def run(*command):
    done = subprocess.run(
        command, cwd=ROOT, capture_output=True, text=True, timeout=600, check=False
    )
    assert done.returncode == 0, done.stderr
    return done


@pytest.mark.usefixtures("empty_cache")
def test_two_processes_predict_every_slice_once(tmp_path):
    folder = tmp_path / "run"
    config = as_file(TINY, tmp_path)
    done = run(*COVNET, "train", "--config", config, "--trainer.devices=2", "--run_dir", folder)
    assert "2 × CPU" in done.stdout
    assert done.stdout.count("Positive class") == 1
    assert "Warning" not in done.stderr
    split, table = (pd.read_csv(folder / name) for name in ("split.csv", "predictions.csv"))
    assert len(table) % 2 == 1
    assert table["path"].tolist() == split["path"][split["part"] == "test"].tolist()
    alone = covnet.evaluate(folder)
    assert all(alone[level] == metrics_of(folder)[level] for level in ("slice", "scan"))


def test_ranks_wait_for_a_fit_that_outlasts_their_time_out(tmp_path):
    script = """
import datetime, sys, time
import torch.distributed as dist
from covnet.process import ranks

store = dist.FileStore(sys.argv[1], 2)
store.set(sys.argv[2], "here")
store.wait(["0", "1"])
dist.init_process_group(
    "gloo", store=store, rank=int(sys.argv[2]), world_size=2, timeout=datetime.timedelta(seconds=5)
)
assert ranks.on_first_patiently(lambda: time.sleep(7) or "fitted") == "fitted"
dist.barrier()  # torch 2.7 can hang if a group is destroyed right after a gather
dist.destroy_process_group()
"""
    command = [sys.executable, "-c", script, tmp_path / "store"]
    jobs = [subprocess.Popen([*command, rank], cwd=ROOT) for rank in "01"]
    assert [job.wait(120) for job in jobs] == [0, 0]


@pytest.mark.parametrize("head", ["svm", "attention"])
def test_two_processes_fit_the_head_that_one_does(head, tmp_path):
    model = {"backbone.frozen": True, "backbone.keep": 30, "head.kind": head}
    settings = [f"--model.{key}={value}" for key, value in model.items()]
    arguments = ["--config", as_file(TINY, tmp_path), *settings, "--run_dir", tmp_path / "two"]
    run(*COVNET, "train", *arguments, "--trainer.devices=2")
    one = covnet.train(TINY, overrides=[*settings, f"--run_dir={tmp_path / 'one'}"])
    tables = [pd.read_csv(folder / "predictions.csv") for folder in (one, tmp_path / "two")]
    pd.testing.assert_frame_equal(*tables, atol=1e-3)


def test_a_recipe_means_the_same_under_torchrun(tmp_path):
    """With nothing drawn per rank, two uneven shares of each batch train as one process does."""
    config = TINY | {
        "model": {
            "backbone": {"name": "small_cnn", "pooling": "avg"},
            "branches": {"hu": {}},
            "head": {"dropout": 0},
            "optimizer": {"name": "sgd", "lr": 1e-3},
        },
        "data.canvas.size": 80,
        "data.folds": 3,
        "trainer": TINY["trainer"] | {"max_steps": 1},
    }
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc_per_node=2"]
    arguments = ["crossval", "--config", as_file(config, tmp_path), "--run_dir", tmp_path / "two"]
    assert "2 × CPU" in run(*launcher, "--local_addr=127.0.0.1", "-m", "covnet", *arguments).stdout
    assert metrics_of(tmp_path / "two")["counts"]["slices"] == 45
    one = covnet.train(config, overrides={"run_dir": tmp_path / "one", "data.fold": 2})
    torch.testing.assert_close(
        weights_of(tmp_path / "two/fold-2/last.ckpt"),
        weights_of(one / "last.ckpt"),
        atol=1e-5,
        rtol=1e-3,
    )
