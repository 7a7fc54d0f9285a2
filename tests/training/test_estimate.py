import logging
import re
from types import SimpleNamespace

import pytest

import covnet
from covnet.training import callbacks
from tests.runs import TINY


def estimates(steps, monkeypatch, caplog):
    """The seconds that are printed for steps of these lengths, of which a third is forward."""
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr(callbacks, "time", SimpleNamespace(monotonic=lambda: clock.now))
    trainer = SimpleNamespace(
        num_training_batches=len(steps), num_val_batches=[7], max_epochs=1, current_epoch=0
    )
    estimate = callbacks.TimeEstimate()
    estimate.on_train_epoch_start()
    with caplog.at_level(logging.INFO, "covnet"):
        for step in steps:
            clock.now += step / 3
            estimate.on_before_backward()
            clock.now += 2 * step / 3
            estimate.on_train_batch_end(trainer, SimpleNamespace(scaler_batch_count=8))
    return [int(found) for found in re.findall(r"about (\d+) s", caplog.text)]


@pytest.mark.parametrize(
    ("start", "expected"),
    [([], [25]), ([3, 2, 1.5], [25]), ([3] * 6, [75, 25]), ([0.5] * 6, [12, 25])],
)
def test_slow_first_steps_do_not_decide_the_estimate(start, expected, monkeypatch, caplog):
    assert estimates(start + [1] * (20 - len(start)), monkeypatch, caplog) == expected


def test_a_run_prints_an_estimate(tmp_path, caplog):
    with caplog.at_level(logging.INFO, "covnet"):
        covnet.train(TINY, overrides={"run_dir": tmp_path, "trainer.max_epochs": 3})
    assert "On this CPU an epoch takes about" in caplog.text
