import os
import subprocess

import yaml

from covnet.evaluation.results import Results
from covnet.training.tracking import Tracking, log_results, tracked
from covnet.workflows.settings import Settings
from tests.runs import COVNET, FULL_REPORT, ROOT, TINY, contents, write_class_folders

NAME = "Winterbottom"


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
    assert len(sessions) == 2
    assert len({session.name.rpartition("-")[2] for session in sessions}) == 1
    files = {path: data for session in sessions for path, data in contents(session).items()}
    uploaded = b"".join(data for path, data in files.items() if path.parent.name != "logs")
    for expected in ("train/loss", "val/auc", "test/slice/auc_low", "test_resnet"):
        assert expected.encode() in uploaded
    for expected in ("test/roc", "test/precision_recall", "test/calibration", "test/confusion"):
        assert expected.encode() in uploaded
    for private in (NAME, "person", ".png", "Epoch 1", "test/errors"):
        assert private.encode() not in uploaded


def test_patients_pictures_go_to_wandb_only_when_asked(trained, tmp_path):
    results = Results.read(trained)
    assert results.appendix.mistakes
    with tracked(Tracking("offline"), tmp_path, "run", {}) as run:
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
    assert Settings(configs, overrides).config.test is False
