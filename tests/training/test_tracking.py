import os
import signal
import socket
import subprocess
import sys

import pytest
import yaml
from wandb.proto.wandb_internal_pb2 import Record

from covnet.cli import main
from covnet.config.settings import Settings
from covnet.evaluation.results import Results
from covnet.storage.run_folder import RunFolder
from covnet.training.tracking import Tracking, log_results, tracked
from tests.runs import COVNET, FULL_REPORT, ROOT, TINY, as_file, contents, write_class_folders

NAME = "Winterbottom"


def records_in(session):
    """An offline session's records. The file is a LevelDB log: 32 KiB blocks of framed pieces."""
    content, at, pieces = next(session.glob("*.wandb")).read_bytes(), 7, b""
    while at < len(content):
        length, kind = int.from_bytes(content[at + 4 : at + 6], "little"), content[at + 6]
        pieces += content[at + 7 : at + 7 + length]
        at += 7 + length
        at += -at % 32768 if -at % 32768 < 7 else 0
        if kind in (1, 4):  # whole, or the last piece
            yield Record.FromString(pieces)
            pieces = b""


def epochs_in(session):
    """The epochs whose validation loss a sync would upload."""
    epochs = []
    for record in records_in(session):
        values = {item.key or item.nested_key[0]: item.value_json for item in record.history.item}
        epochs += [int(values["epoch"])] if "val/loss" in values else []
    return epochs


def test_wandb_gets_curves_and_settings_but_no_name(tmp_path):
    """With no login and no terminal, the run goes offline; its files are what a sync uploads."""
    home = tmp_path / NAME
    root = write_class_folders(home / f"{NAME}_scans", ("normal", f"ill_{NAME}"))
    (root / "normal/person1").rename(root / f"normal/{NAME}")
    config = home / f"{NAME}.yaml"
    config.write_text(yaml.safe_dump(TINY | FULL_REPORT))
    env = {k: v for k, v in os.environ.items() if not k.startswith(("WANDB", "NETRC"))}
    env |= {"HOME": str(tmp_path), "WANDB_BASE_URL": "http://127.0.0.1:9"}
    run = home / "run"
    for arguments in (
        ["--config", config, "--config", "data/folder.yaml", "--data.root", root, "--run_dir", run],
        ["--resume", run, "--trainer.max_epochs=3"],
    ):
        command = [*COVNET, "train", *arguments]
        options = {"cwd": home, "env": env, "stdin": subprocess.DEVNULL, "timeout": 600}
        done = subprocess.run(command, capture_output=True, text=True, check=True, **options)
        assert "W&B is offline" in done.stdout
        assert "Warning" not in done.stderr

    sessions = list((run / "wandb").glob("offline-run-*"))
    assert [s.name.rpartition("-")[2] for s in sessions] == [(run / "wandb/run-id").read_text()]
    assert epochs_in(sessions[0]) == [0, 1, 2]
    files = {path: data for session in sessions for path, data in contents(session).items()}
    uploaded = b"".join(data for path, data in files.items() if path.parent.name != "logs")
    for expected in ("train/loss", "val/auc", "test/patient/auc_low", "test_resnet"):
        assert expected.encode() in uploaded
    for expected in ("test/roc", "test/precision_recall", "test/calibration", "test/confusion"):
        assert expected.encode() in uploaded
    for private in (
        NAME,
        "person",
        ".png",
        "Epoch 1",
        "test/errors",
        str(tmp_path),
        str(ROOT),
        "staging",
    ):
        assert private.encode() not in uploaded
    assert f'"{socket.gethostname()}"' not in "".join(map(str, records_in(sessions[0])))


def test_patients_images_go_to_wandb_only_when_asked(trained, tmp_path):
    results = Results.read(trained)
    assert results.appendix.mistakes
    with tracked(Tracking("offline"), RunFolder(tmp_path), {}) as run:
        log_results(run, results, pictures=False)
        assert not list(tmp_path.rglob("*.png"))
        log_results(run, results, pictures=True)
    assert len(list(tmp_path.rglob("*.png"))) == len(results.appendix.mistakes)


def test_the_sweep_selects_on_validation_and_sets_real_settings():
    sweep = yaml.safe_load((ROOT / "sweep.yaml").read_text())
    assert sweep["metric"]["name"] == "val/best_loss"
    arguments = [word for word in sweep["command"] if word.startswith("--")]
    configs = [word.partition("=")[2] for word in arguments if word.startswith("--config=")]
    overrides = [word for word in arguments if not word.startswith("--config=")]
    for key, choice in sweep["parameters"].items():
        overrides.append(f"--{key}={choice['values'][-1] if 'values' in choice else choice['max']}")
    assert Settings(configs, overrides).config["test"] is False


@pytest.mark.parametrize(
    ("machine", "expected"), [("localhost:8765", True), ("localhost:1", False)]
)
def test_a_login_is_found_under_its_port(machine, expected, tmp_path):
    (tmp_path / "netrc").write_text(f"machine {machine}\n  login user\n  password {'a' * 40}\n")
    own = {"NETRC": str(tmp_path / "netrc"), "HOME": str(tmp_path), "WANDB_MODE": "online"}
    own |= {"WANDB_BASE_URL": "http://localhost:8765", "WANDB_ERROR_REPORTING": "false"}
    code = "from covnet.training.tracking import _logged_in; print(_logged_in())"
    printed = subprocess.check_output([sys.executable, "-c", code], env=os.environ | own, text=True)
    assert printed.strip() == str(expected)


def test_ctrl_c_says_how_to_continue_without_a_traceback(tmp_path, monkeypatch, capfd):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setattr("covnet.training.Classifier.training_step", interrupt)
    handler = signal.getsignal(signal.SIGINT)
    assert (
        main(["train", f"--config={as_file(TINY, tmp_path)}", f"--run_dir={tmp_path}/run"]) == 130
    )
    printed = capfd.readouterr().err
    assert f"--resume {tmp_path}/run" in printed
    assert "Traceback" not in printed
    assert signal.getsignal(signal.SIGINT) is handler
