import errno
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
import yaml
from PIL import Image
from pytorch_lightning import Callback

import covnet
from covnet import CovnetError
from covnet.config.merging import stack
from covnet.storage import run_folder
from covnet.storage.run_folder import RunFolder
from covnet.training.classifier import Classifier
from tests.runs import (
    COVNET,
    ROOT,
    TINY,
    as_file,
    assert_same_weights,
    contents,
    metrics_of,
    own_data,
    write_class_folders,
)


def state_of(run):
    return torch.load(run / "last.ckpt", weights_only=True)


def test_a_killed_run_resumes_bit_for_bit(tmp_path):
    optimizer = {"lr": 0.02, "schedule": "plateau", "every": 1, "factor": 0.7, "patience": None}
    config = TINY | {"model.optimizer": optimizer, "data.num_workers": 2, "trainer.max_epochs": 14}
    straight = covnet.train(config, overrides={"run_dir": tmp_path / "straight"})
    rates = [record["lr"] for record in state_of(straight)["history"]]
    first_drop = next(epoch for epoch, rate in enumerate(rates) if rate < rates[0])

    killed = tmp_path / "killed"
    command = [*COVNET, "train", "--config", as_file(config, tmp_path), "--run_dir", killed]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.DEVNULL) as job:
        while not (killed / "last.ckpt").exists() or len(state_of(killed)["history"]) < first_drop:
            assert job.poll() is None
            time.sleep(0.02)
        job.send_signal(signal.SIGKILL)
    assert len(state_of(killed)["history"]) < 14

    covnet.resume(killed)
    for name in ("best.ckpt", "last.ckpt"):
        assert_same_weights(killed / name, straight / name)
    assert state_of(killed)["history"] == state_of(straight)["history"]
    assert metrics_of(killed) == metrics_of(straight)


def test_a_run_that_stopped_early_does_not_train_on(tmp_path):
    overrides = {"model.optimizer": {"lr": 0.1, "patience": 1}, "trainer.max_epochs": 30}
    run = covnet.train(TINY, overrides=overrides | {"run_dir": tmp_path})
    losses, metrics = [record["val/loss"] for record in state_of(run)["history"]], metrics_of(run)
    assert metrics["best_epoch"] == losses.index(min(losses)) + 1 == len(losses) - 1
    (run / "metrics.json").unlink()
    assert metrics_of(covnet.resume(run)) == metrics
    assert len(state_of(run)["history"]) == len(losses)


def test_a_finished_run_is_left_alone_unless_extended(trained, tmp_path):
    run = shutil.copytree(trained, tmp_path / "moved")
    before = contents(run)
    covnet.resume(run)
    assert contents(run) == before
    with pytest.raises(CovnetError, match="cannot change"):
        covnet.resume(run, {"model.optimizer.lr": 1})
    with pytest.raises(CovnetError, match="has trained 2 epochs"):
        covnet.resume(run, {"trainer.max_epochs": 1})
    assert contents(run) == before
    covnet.resume(run, {"trainer.max_epochs": 3})
    assert len(state_of(run)["history"]) == 3


def fail_in_second_epoch(monkeypatch):
    losses = Classifier.losses
    monkeypatch.setattr(
        Classifier, "losses", lambda self, b: losses(self, b) * [1, torch.nan][self.current_epoch]
    )


def test_a_nan_loss_keeps_the_last_good_checkpoint(tmp_path, monkeypatch):
    fail_in_second_epoch(monkeypatch)
    with pytest.raises(CovnetError, match="loss became nan in epoch 2"):
        covnet.train(TINY, overrides={"run_dir": tmp_path})
    for name in ("best.ckpt", "last.ckpt"):
        assert covnet.load(tmp_path / name)(torch.rand(1, 1, 48, 48)).isfinite().all()


def test_a_full_disk_keeps_the_last_good_checkpoint(trained, tmp_path, monkeypatch):
    def write_bytes(path, data, write=Path.write_bytes):
        if path.suffix == ".ckpt" and (tmp_path / "last.ckpt").exists():
            write(path, data[:1000])
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(path, data)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", write_bytes)
        with pytest.raises(CovnetError, match="No space left"):
            covnet.train(TINY, overrides={"run_dir": tmp_path})
    assert_same_weights(covnet.resume(tmp_path) / "last.ckpt", trained / "last.ckpt")


def test_a_requeued_job_finds_its_run(trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, value in {"NTASKS": "1", "JOB_ID": "42", "JOB_NAME": "ct", "PROCID": "0"}.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    with monkeypatch.context() as patch:
        fail_in_second_epoch(patch)
        with pytest.raises(CovnetError):
            covnet.train(TINY)
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    run = covnet.train(TINY)
    assert list(run.parent.iterdir()) == [run]
    assert_same_weights(run / "last.ckpt", trained / "last.ckpt")


def test_changed_data_is_refused(tmp_path):
    root = write_class_folders(tmp_path / "scans")
    run = covnet.train(TINY, own_data(root), overrides={"run_dir": tmp_path / "run"})
    before = contents(run)
    edited = root / "covid/person100/0.png"
    Image.open(edited).rotate(90).save(edited)
    (root / "normal/person1/0.png").rename(root / "normal/person1/2.png")
    with pytest.raises(CovnetError, match=r"(?s)has changed.*missing: 1.*new: 1.*other pixels: 1"):
        covnet.resume(run, {"trainer.max_epochs": 3})
    assert contents(run) == before


def test_two_jobs_never_write_one_run(trained, monkeypatch):
    monkeypatch.setattr(run_folder, "LOCK_WAIT_SECONDS", 0)
    with RunFolder(trained).locked(), pytest.raises(CovnetError, match="Another job"):
        covnet.resume(trained)


PLANTED = {"class_path": "planted.Thing"}


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("trainer.callbacks", [PLANTED]),
        ("trainer.callbacks", ["planted.Thing"]),
        ("trainer.logger", PLANTED),
        ("trainer.profiler", "planted.Thing"),
        ("trainer.plugins", [PLANTED]),
        ("model.branches.hu.options", {"log": PLANTED}),
        (
            "trainer.callbacks",
            [
                {
                    "class_path": "pytorch_lightning.callbacks.LambdaCallback",
                    "init_args": {"on_train_start": "planted.Thing"},
                }
            ],
        ),
    ],
)
def test_resuming_imports_nothing_that_the_run_names(key, value, trained, tmp_path, monkeypatch):
    (tmp_path / "planted.py").write_text("from pytorch_lightning import Callback as Thing")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "planted", raising=False)
    run = shutil.copytree(trained, tmp_path / "run")
    config = stack([yaml.safe_load((run / "config.yaml").read_text()), {key: value}])
    (run / "config.yaml").write_text(yaml.safe_dump(config))
    with pytest.raises(CovnetError, match="names"):
        covnet.resume(run, {"trainer.max_epochs": 3})
    assert "planted" not in sys.modules


class Counter(Callback):
    epochs = 0

    def on_train_epoch_start(self, *_):
        Counter.epochs += 1


def test_lightnings_own_callbacks_resume_and_others_are_given_again(tmp_path):
    own = f"--trainer.callbacks+={__name__}.Counter"
    arguments = ["--trainer.logger=CSVLogger", f"--trainer.logger.save_dir={tmp_path}/logs"]
    arguments += ["--trainer.callbacks+=ModelCheckpoint", "--trainer.callbacks.monitor=val/auc"]
    run = covnet.train(TINY, overrides=[*arguments, f"--run_dir={tmp_path}/run"])
    covnet.resume(run, ["--trainer.max_epochs=3", own])
    with pytest.raises(CovnetError, match="give it again"):
        covnet.resume(run, ["--trainer.max_epochs=4"])
    covnet.resume(run, ["--trainer.max_epochs=4", own])
    assert Counter.epochs == 2
    assert covnet.load(next(tmp_path.glob("logs/**/*.ckpt"))).classes == ["non-covid", "covid"]
