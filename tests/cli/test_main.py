import os
import re
import subprocess
import sys

import pytest

from covnet.cli import main
from covnet.config.recipes import bundled_names
from tests.runs import COVNET, ROOT, TINY, as_file, contents


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--config vgg16_huu.yaml", "Did you mean vgg16_hu.yaml"),
        ("--config demo.yaml --trainer.max_epoch=2", "Did you mean trainer.max_epochs"),
        ("--config demo.yaml --model.backbone.nme=x", "Did you mean model.backbone.name"),
        ("--config demo.yaml --trainer.max_epochs=many", "trainer.max_epochs cannot be many"),
        ("--config demo.yaml --data.protocol=slice", "published"),
        ("--config demo.yaml --data.fold=5", "count from 0"),
        ("--config demo.yaml --data.root=.", "data/folder.yaml"),
        ("--config demo.yaml --data.people=4", "Too few patients"),
        ("--config demo.yaml --data.people=4 --model.backbone.name=vg16", "Did you mean vgg16"),
        ("--config demo.yaml --data.people=4 --model.backbone.name=test_resnet", "pretrained"),
        ("--config vgg16_hu.yaml --data.root=nowhere", "There is no folder nowhere"),
        ("--config vgg16_hu.yaml --config data/folder.yaml", "--data.root"),
        ("--resume nowhere", "not a run's folder"),
    ],
)
def test_bad_input_gives_one_message_and_no_run(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["train", *arguments.split()]) == 1
    errors = capsys.readouterr().err
    assert errors.count("Error: ") == 1
    assert message in errors
    assert not list(tmp_path.iterdir())


def test_what_the_user_sees(tmp_path, capsys):
    run = str(tmp_path / "run")
    assert main(["train", "--config", as_file(TINY, tmp_path), "--run_dir", run]) == 0
    shown = capsys.readouterr().out
    for text in ("96 (test_resnet) + 7 (hu)", "precision 32-true", "--config frozen.yaml", run):
        assert text in shown
    assert main(["evaluate", run]) == 0
    summary = capsys.readouterr().out
    assert summary.strip() in shown
    assert all(text in summary for text in ("95 %", "Protocol:", "Positive class: covid"))


def test_the_cache_is_listed_and_cleared(empty_cache, tmp_path, capsys):
    main(["train", "--config", as_file(TINY, tmp_path), "--run_dir", str(tmp_path / "run")])
    for action, entries in (("list", 45), ("clear", 0)):
        assert main(["cache", action]) == 0
        assert f"slices {entries} entries" in " ".join(capsys.readouterr().out.split())
    assert not contents(empty_cache)


def test_the_full_help_has_every_setting(capsys):
    assert main(["train", "--help=all"]) == 0
    shown = capsys.readouterr().out
    assert all(
        key in shown for key in ("--data.canvas.size", "--model.optimizer.lr", "--trainer.devices")
    )


def test_a_normal_run_prints_nothing_from_libraries(tmp_path):
    command = [*COVNET, "train", "-c", "demo.yaml", "--data.people=16", "--trainer.max_epochs=1"]
    environment = os.environ | {"WANDB_MODE": "offline", "TQDM_DISABLE": "1"}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stderr.strip()) == (0, "")
    assert "Report:" in done.stdout


def test_every_config_is_listed_with_a_description(capsys):
    assert main(["recipes"]) == 0
    recipes, overlays = capsys.readouterr().out.split("Overlays")
    assert all(re.search(rf" {name} +\w", recipes + overlays) for name in bundled_names())
    assert ("demo.yaml" in recipes, "frozen.yaml" in overlays) == (True, True)


@pytest.mark.parametrize(
    ("arguments", "shown"), [("train.py --help", "--data.protocol"), ("-m covnet recipes", "demo")]
)
def test_help_does_not_wait_for_torch(arguments, shown):
    command = [sys.executable, "-X", "importtime", *arguments.split()]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)
    assert shown in done.stdout
    assert "torch" not in done.stderr


@pytest.mark.parametrize("command", ["predict", "segment", "compare"])
def test_commands_that_train_nothing_do_not_import_what_trains(command):
    code = f"import sys, covnet.cli.commands; covnet.{command}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"pytorch_lightning", "wandb", "matplotlib", "sklearn", "kornia"} & set(loaded)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [("--config demo.yaml --metric=f2", "sensitivity"), ("--resume r --metric=auc", "plan")],
)
def test_an_ablations_metric_is_never_ignored(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["ablate", *arguments.split()]) == 1
    assert message in capsys.readouterr().err
