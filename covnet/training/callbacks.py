"""What a run adds around the steps: progress, an estimate of the time, and exact float32."""

import logging
import sys
import time
from contextlib import ExitStack
from statistics import median_low
from typing import Any, cast

from pytorch_lightning import Callback, LightningModule, Trainer
from pytorch_lightning.callbacks import ProgressBar as AnyProgressBar
from pytorch_lightning.callbacks import TQDMProgressBar

from covnet.inference.predictor import Predictor
from covnet.inference.runtime import Runtime
from covnet.models.backbones import PretrainedCNN
from covnet.process.ranks import duration
from covnet.process.tf32 import without_tf32
from covnet.training.task import Task

log = logging.getLogger(__name__)

_ESTIMATE_AFTER = (4, 16, 64)  # steps
_LARGE_ERROR = 0.25  # An estimate that is off by more than this share is corrected.


def callbacks_for(
    task: Task, runtime: Runtime, given: list[Callback], *, wants_bar: bool | None
) -> list[Callback]:
    """Return the callbacks that a run adds to those that the user has given."""
    callbacks: list[Callback] = [WithoutTF32()]
    if not any(isinstance(callback, AnyProgressBar) for callback in given):
        if wants_bar or (wants_bar is None and sys.stdout.isatty()):
            callbacks.append(ProgressBar())
        elif wants_bar is None:
            callbacks.append(EpochLine())
    if runtime.device.type == "cpu":
        model = task.model
        branches = model.network.branches.values() if isinstance(model, Predictor) else []
        if any(b.learns and isinstance(b.extractor, PretrainedCNN) for b in branches):
            advice = " To train fewer layers, add --config last_stage.yaml or --config frozen.yaml."
            callbacks.append(TimeEstimate(advice))
        elif not branches or any(branch.learns for branch in branches):
            callbacks.append(TimeEstimate())
    return callbacks


class WithoutTF32(Callback):
    """Makes float32 mean the same in training and validation as in testing and prediction."""

    def __init__(self) -> None:
        self._stack = ExitStack()

    def setup(self, *_: Any, **__: Any) -> None:
        """Turn TF32 off."""
        self._stack.enter_context(without_tf32())

    def teardown(self, *_: Any, **__: Any) -> None:
        """Restore the caller's settings."""
        self._stack.close()

    on_exception = teardown


class ProgressBar(TQDMProgressBar):
    """A bar that counts epochs from 1."""

    def on_train_epoch_start(self, trainer: Trainer, *_: Any) -> None:
        """Name the epoch."""
        super().on_train_epoch_start(trainer)
        self.train_progress_bar.set_description(f"Epoch {trainer.current_epoch + 1}")

    def get_metrics(self, trainer: Trainer, pl_module: LightningModule) -> dict[str, Any]:
        """Return the task's metrics, without the logger's version."""
        return dict(trainer.progress_bar_metrics)


class EpochLine(Callback):
    """Prints one line for each epoch, where the output is a log file and no terminal."""

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Print the validation metrics."""
        metrics = trainer.callback_metrics.items()
        values = ", ".join(
            f"{name} {value:.3f}"
            for name, value in metrics
            if name.startswith("val/") and "best" not in name
        )
        if not trainer.sanity_checking:
            is_averaged = cast("Task", pl_module).is_averaged
            title = "Averaged weights" if is_averaged else f"Epoch {trainer.current_epoch + 1}"
            log.info("%s: %s", title, values)


class TimeEstimate(Callback):
    """Says after a few steps how long training will take, followed by some advice.

    The first steps are slow, as memory is still being claimed, and another program can slow any
    of them. So it looks again later, and corrects an estimate that was clearly wrong.
    """

    def __init__(self, advice: str = "") -> None:
        self.advice = advice
        self._steps: list[float] = []
        self._forwards: list[float] = []
        self._said: float | None = None

    def on_train_epoch_start(self, *_: Any) -> None:
        """Start the clock, so that a step includes its loading."""
        self._started = time.monotonic()

    def on_before_backward(self, *_: Any) -> None:
        """Note the time that a batch would take without training."""
        self._forwards.append(time.monotonic() - self._started)

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        """Print the estimate, if one is due."""
        self._steps.append(time.monotonic() - self._started)
        self._started += self._steps[-1]
        if (count := len(self._steps)) not in _ESTIMATE_AFTER:
            return
        step, forward = (median_low(times[count // 2 :]) for times in (self._steps, self._forwards))
        passes = sum(trainer.num_val_batches) + cast("Task", pl_module).scaler_batch_count
        epoch = step * trainer.num_training_batches + forward * passes
        if self._said is None or abs(self._said - epoch) > _LARGE_ERROR * epoch:
            left = (trainer.max_epochs or 0) - trainer.current_epoch
            total = f", up to {duration(epoch * left)} for {left}" if left > 1 else ""
            now, advice = ("now ", "") if self._said else ("", self.advice)
            log.info(
                "On this CPU an epoch %stakes about %s%s.%s", now, duration(epoch), total, advice
            )
            self._said = epoch
