"""A run's two checkpoints: when they are written, and how."""

import logging
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from enum import Enum
from pathlib import Path
from typing import Any, cast

from lightning_utilities.core.apply_func import apply_to_collection
from pytorch_lightning import LightningModule, Trainer
from pytorch_lightning.callbacks import Checkpoint
from pytorch_lightning.plugins import CheckpointIO
from torch import Tensor

from covnet.storage.checkpoint import read_checkpoint, write_checkpoint
from covnet.storage.run_folder import RunFolder
from covnet.training.averaging import final_averaging
from covnet.training.history import has_stalled
from covnet.training.task import Task

log = logging.getLogger(__name__)

_TRAINING_STATE = (
    *("optimizer_states", "lr_schedulers", "callbacks"),
    *("current_model_state", "averaging_state"),
)
_MOST_WAITING = 2  # One epoch writes this many files.


class InBackground(Enum):
    """The `storage_options` that ask for a checkpoint to be written while training goes on."""

    WEIGHTS = "the model alone"
    EVERYTHING = "all that a resume needs"


class SafeCheckpointIO(CheckpointIO):
    """Writes checkpoints atomically and in order, and reads them without running code in them.

    Lightning's `AsyncCheckpointIO` goes on after a failed write, and lets its queue grow without
    limit. Here a failure cancels all later writes and stops the training, so `last.ckpt` is never
    ahead of `best.ckpt`.
    """

    def __init__(self) -> None:
        self._writer: ThreadPoolExecutor | None = None
        self._writes: deque[Future[None]] = deque()

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any = None
    ) -> None:
        """Write a checkpoint now, or copy it and leave the writing to a thread."""
        if not isinstance(storage_options, InBackground):
            self.wait()
            write_checkpoint(checkpoint, Path(path))
            return
        self.wait(leaving=_MOST_WAITING - 1)
        if storage_options is InBackground.WEIGHTS:
            checkpoint = {k: value for k, value in checkpoint.items() if k not in _TRAINING_STATE}
        copy, previous = _copied(checkpoint), list(self._writes)

        def write() -> None:
            for earlier in previous:
                earlier.result()
            previous.clear()
            write_checkpoint(copy, Path(path))

        self._writer = self._writer or ThreadPoolExecutor(1, "checkpoints")
        self._writes.append(self._writer.submit(write))

    def wait(self, leaving: int = 0) -> None:
        """Wait until at most some writes are unfinished, and raise the error of any that failed."""
        while self._writes and (len(self._writes) > leaving or self._writes[0].done()):
            self._writes.popleft().result()

    def load_checkpoint(
        self, path: str | Path, map_location: Any = None, weights_only: bool | None = None
    ) -> dict[str, Any]:
        """Read safely."""
        self.wait()
        return read_checkpoint(Path(path))

    def remove_checkpoint(self, path: str | Path) -> None:
        """Delete the file."""
        Path(path).unlink(missing_ok=True)

    def teardown(self) -> None:
        """Finish the writes. Their errors are left to `wait`, so that they hide no other."""
        if self._writer is not None:
            self._writer.shutdown()
            self._writer = None


def _copied(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Return a copy on the CPU, in which a tensor that stands under two names is still one."""
    copies: dict[object, Tensor] = {}

    def copy(tensor: Tensor) -> Tensor:
        key = tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
        if key not in copies:
            copies[key] = tensor.detach().to("cpu", copy=True)
        return copies[key]

    return dict(apply_to_collection(checkpoint, Tensor, copy))


class KeepBest(Checkpoint):
    """Saves `best.ckpt` and `last.ckpt`, and stops when validation has stopped improving.

    It works from the task's history alone. Lightning's own two callbacks keep absolute paths in the
    checkpoint, and train on when a run that had already stopped is resumed.

    The best checkpoint is saved straight after its validation, and with the hooks of all callbacks.
    So it holds the weights that were validated, also where a callback has swapped in an average.
    """

    def __init__(self, run: RunFolder) -> None:
        self.run = run

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Stop a resumed run that had already stopped."""
        self._stop_if_stalled(trainer, cast("Task", pl_module))
        if trainer.should_stop:
            log.info("The run had stopped early, so it trains no further epoch.")

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Save the best. If the job dies before `last.ckpt` follows, a resume repeats the epoch."""
        if cast("Task", pl_module).has_improved:
            self._save(trainer, self.run.best, InBackground.WEIGHTS)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Save the state that a resume starts from."""
        task = cast("Task", pl_module)
        if task.optimization.monitor not in task.best:  # Nothing has been validated so far.
            self._save(trainer, self.run.best, InBackground.WEIGHTS)
        # A resume after the last epoch would skip the averaging, so that epoch is saved after it.
        if not (final_averaging(trainer) and trainer.current_epoch + 1 == trainer.max_epochs):
            self._save(trainer, self.run.last, InBackground.EVERYTHING)
        self._stop_if_stalled(trainer, task)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Save weights that have been averaged now that training has ended."""
        if final_averaging(trainer):
            # The task's own hook, which validates them, comes after those of the callbacks.
            cast("Task", pl_module).validate_average()
            if not trainer.enable_validation:
                self._save(trainer, self.run.best, InBackground.WEIGHTS)
            self._save(trainer, self.run.last, InBackground.EVERYTHING)

    def _save(self, trainer: Trainer, path: Path, contents: InBackground) -> None:
        if not trainer.fast_dev_run:  # type: ignore[attr-defined]
            trainer.save_checkpoint(path, weights_only=False, storage_options=contents)

    def _stop_if_stalled(self, trainer: Trainer, task: Task) -> None:
        """Stop early, unless the weights are to be averaged over the last epochs."""
        monitor, patience = task.optimization.monitor, task.optimization.patience
        if has_stalled(task.history, monitor, patience) and not final_averaging(trainer):
            trainer.should_stop = True
