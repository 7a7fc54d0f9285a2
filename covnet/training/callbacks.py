"""What happens around the steps: checkpoints, early stopping, progress and a time estimate."""

import logging
import sys
import time
from contextlib import ExitStack
from statistics import median_low
from typing import Any, cast

from pytorch_lightning import Callback, LightningModule, Trainer
from pytorch_lightning.callbacks import Checkpoint, TQDMProgressBar
from pytorch_lightning.callbacks import ProgressBar as AnyProgressBar

from covnet.inference.predictor import Predictor
from covnet.inference.runtime import Runtime
from covnet.models.backbones import PretrainedCNN
from covnet.ranks import duration
from covnet.storage.run_folder import RunFolder
from covnet.tf32 import without_tf32
from covnet.training.launch import Options, listed
from covnet.training.task import Task

log = logging.getLogger(__name__)

_ESTIMATE_AFTER = (4, 16, 64)  # steps
_CLEARLY = 0.25


def callbacks_for(task: Task, runtime: Runtime, run: RunFolder, options: Options) -> Options:
    """Return the Trainer's settings for the user's callbacks, and those that a run adds."""
    callbacks: list[Callback] = listed(options["callbacks"])
    wanted = options["enable_progress_bar"]
    model = task.model
    is_fitted = isinstance(model, Predictor) and model.network.is_fitted
    if not any(isinstance(callback, AnyProgressBar) for callback in callbacks):
        if wanted or (wanted is None and sys.stdout.isatty() and not is_fitted):
            callbacks.append(ProgressBar())
        elif wanted is None and not is_fitted:
            callbacks.append(EpochLine())
    if runtime.device.type == "cpu":
        branches = model.network.branches.values() if isinstance(model, Predictor) else []
        if any(b.learns and isinstance(b.extractor, PretrainedCNN) for b in branches):
            advice = " To train fewer layers, add --config last_stage.yaml or --config frozen.yaml."
            callbacks.append(TimeEstimate(advice))
        elif not branches or any(branch.learns for branch in branches):
            callbacks.append(TimeEstimate())
    has_bar = any(isinstance(callback, AnyProgressBar) for callback in callbacks)
    callbacks += [WithoutTF32(), KeepBest(run)]
    return {"callbacks": callbacks, "enable_progress_bar": has_bar}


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


class KeepBest(Checkpoint):
    """Saves `best.ckpt` and `last.ckpt`, and stops when validation has stopped improving.

    It works from the task's history alone. Lightning's own two callbacks keep absolute paths in the
    checkpoint, and train on when a run that had already stopped is resumed.
    """

    def __init__(self, run: RunFolder) -> None:
        self.run = run

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Stop a resumed run that had already stopped."""
        self._stop_if_stale(trainer, cast("Task", pl_module))

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Save the best first: if the job dies in between, the resume repeats this epoch."""
        task = cast("Task", pl_module)
        if trainer.fast_dev_run:  # type: ignore[attr-defined]
            return
        if task.best is task.history[-1]:
            trainer.save_checkpoint(self.run.best, weights_only=True)
        trainer.save_checkpoint(self.run.last, weights_only=False)
        self._stop_if_stale(trainer, task)

    def _stop_if_stale(self, trainer: Trainer, task: Task) -> None:
        patience = task.optimization.patience
        if patience and task.history and len(task.history) - 1 - task.best["epoch"] >= patience:
            trainer.should_stop = True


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
            log.info("Epoch %d: %s", trainer.current_epoch + 1, values)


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
        step, forward = (median_low(own[count // 2 :]) for own in (self._steps, self._forwards))
        passes = sum(trainer.num_val_batches) + cast("Task", pl_module).rescaled_batches
        epoch = step * trainer.num_training_batches + forward * passes
        if self._said is None or abs(self._said - epoch) > _CLEARLY * epoch:
            left = (trainer.max_epochs or 0) - trainer.current_epoch
            total = f", up to {duration(epoch * left)} for {left}" if left > 1 else ""
            now, advice = ("now ", "") if self._said else ("", self.advice)
            log.info(
                "On this CPU an epoch %stakes about %s%s.%s", now, duration(epoch), total, advice
            )
            self._said = epoch
