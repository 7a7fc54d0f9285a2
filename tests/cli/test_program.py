import gc
import sys

import pytest

from covnet import cli
from covnet.process import memory

PRINT = ["--config=demo.yaml", "--print_config"]


@pytest.fixture
def changes(monkeypatch):
    made = []
    monkeypatch.setattr(memory, "keep_freed", made.append)
    monkeypatch.setattr(memory, "collect_less", lambda: made.append("collector"))
    return made


def test_a_call_from_python_leaves_the_process_alone(changes, tmp_path):
    before = gc.get_threshold()
    short = ["--trainer.fast_dev_run=true", "--data.people=15", f"--run_dir={tmp_path}"]
    assert cli.main(["train", "--config=demo.yaml", *short]) == 0
    assert (changes, gc.get_threshold()) == ([], before)


@pytest.mark.parametrize(
    ("words", "expected", "status"),
    [
        (["train", *PRINT], ["collector", memory.ALL], 0),
        (["predict", "missing", "missing.png"], ["collector"], 1),
    ],
)
def test_only_the_training_program_keeps_freed_memory(
    words, expected, status, changes, monkeypatch
):
    monkeypatch.setattr(sys, "argv", ["covnet", *words])
    with pytest.raises(SystemExit) as stop:
        cli.program()
    assert (changes, stop.value.code) == (expected, status)
