"""The two ways in which a stage learns: by gradients under a Trainer, or by fitting a head once."""

import logging
import signal
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version

from lightning_fabric.utilities.exceptions import MisconfigurationException
from lightning_fabric.utilities.spike import TrainingSpikeException
from pytorch_lightning import Trainer, callbacks
from pytorch_lightning.loggers import CSVLogger, Logger
from pytorch_lightning.utilities.exceptions import SIGTERMException

from covnet.data.module import SliceData
from covnet.errors import CovnetError
from covnet.inference.checkpoints import read_model
from covnet.inference.predictor import Model
from covnet.inference.runtime import Runtime
from covnet.process import ranks
from covnet.runs.progress import FITTED_ONCE
from covnet.runs.stages import Stage
from covnet.storage.checkpoint import read_checkpoint, read_history, write_checkpoint
from covnet.storage.ownership import training_key
from covnet.training import Classifier
from covnet.training.callbacks import callbacks_for
from covnet.training.checkpointing import KeepBest, SafeCheckpointIO
from covnet.training.compatibility import FINDERS
from covnet.training.head_fitting import fit_head
from covnet.training.launch import listed, make_trainer, quiet_lightning
from covnet.training.preparation import prepare

log = logging.getLogger(__name__)

Learner = Callable[[SliceData, Logger | None], Model]
"""Takes a stage's data and its W&B logger, saves the checkpoints, and returns the best model."""

_MONITORS = (
    callbacks.LearningRateMonitor,
    callbacks.DeviceStatsMonitor,
    callbacks.ThroughputMonitor,
)


def learner_for(stage: Stage, runtime: Runtime) -> Learner:
    """Return the way in which a stage learns. Settings that it cannot work with are refused now."""
    task = stage.task
    if isinstance(task, Classifier) and task.model.network.is_fitted:
        return partial(_fit_once, stage, task, runtime)
    return _Training(stage, _trainer(stage, runtime))


def _fit_once(
    stage: Stage, task: Classifier, runtime: Runtime, data: SliceData, tracker: Logger | None
) -> Model:
    """Extract the features, scale them, fit the head, calibrate it and save the model."""
    model, folder = task.model.eval(), stage.folder
    if stage.checkpoint is not None:
        task.history = read_history(stage.checkpoint)
        return model
    runtime.place(model)
    prepared = prepare(model, data, runtime, task.balance, task.specificity)
    scores = fit_head(prepared, task.needs, task.seed, folder.path)
    task.history, task.training_set = [{"epoch": 0, **scores}], training_key(data.cohort.table)
    checkpoint = {
        "state_dict": task.state_dict(),
        "hyper_parameters": dict(task.hparams),
        "pytorch-lightning_version": version("pytorch-lightning"),
        FITTED_ONCE: True,
    }
    task.on_save_checkpoint(checkpoint)
    if not stage.settings.trainer["fast_dev_run"]:
        ranks.on_first(lambda: write_checkpoint(checkpoint, folder.best))
    for logger in _loggers(stage, tracker):
        logger.log_metrics(scores | {"val/best_loss": scores["val/loss"]}, step=0)
        logger.finalize("success")
    return model


def _loggers(stage: Stage, tracker: Logger | None) -> list[Logger]:
    wanted = stage.settings.trainer["logger"]
    return [] if wanted is False else [*listed(wanted), *listed(tracker)]


def _trainer(stage: Stage, runtime: Runtime) -> Trainer:
    options, folder = stage.settings.trainer, stage.folder
    if 0 in (options["max_epochs"], options["max_steps"]):
        ranks.fail("trainer.max_epochs and trainer.max_steps must be at least 1.")
    given = listed(options["callbacks"])
    stage.task.check_callbacks(given, ranks.world())
    stage.task.optimization.check()
    for callback in given:
        if isinstance(callback, callbacks.BasePredictionWriter):
            ranks.fail(
                f"{type(callback).__name__} cannot be used here: a run never calls "
                "Trainer.predict. It writes predictions.csv, and `covnet predict` takes new scans."
            )
    if stage.checkpoint is not None:  # What they found is in the checkpoint.
        given = [callback for callback in given if not isinstance(callback, FINDERS)]
    added = callbacks_for(stage.task, runtime, given, wants_bar=options["enable_progress_bar"])
    every_callback = [*given, *added, KeepBest(folder)]
    return make_trainer(
        options
        | {
            "callbacks": every_callback,
            "enable_progress_bar": any(
                isinstance(c, callbacks.ProgressBar) for c in every_callback
            ),
            "plugins": [*listed(options["plugins"]), SafeCheckpointIO()],
            "logger": listed(options["logger"]) or False,
            "default_root_dir": folder.path,
        }
    )


@dataclass(frozen=True)
class _Training:
    """Trains a stage by gradients, from its last whole epoch if it has one."""

    stage: Stage
    trainer: Trainer

    def __call__(self, data: SliceData, tracker: Logger | None) -> Model:
        stage, trainer, task = self.stage, self.trainer, self.stage.task
        options = stage.settings.trainer
        trainer.loggers = _loggers(stage, tracker)
        has_monitor = any(isinstance(one, _MONITORS) for one in listed(options["callbacks"]))
        if has_monitor and not trainer.loggers and options["logger"] is not False:
            trainer.loggers = [CSVLogger(stage.folder.path, "logs")]
        if stage.checkpoint is not None:
            self._restore_what_was_found(data)
        on_ctrl_c = signal.getsignal(signal.SIGINT)
        try:
            with quiet_lightning():
                trainer.fit(task, datamodule=data, ckpt_path=stage.checkpoint)
        except SIGTERMException:  # Lightning would exit as if the run had succeeded.
            raise CovnetError(
                f"Stopped by SIGTERM. Continue with --resume {stage.folder.whole.path}"
            ) from None
        except SystemExit as stop:
            if not isinstance(stop.__context__, KeyboardInterrupt):
                raise
            signal.signal(signal.SIGINT, on_ctrl_c)  # Lightning ignores Ctrl-C from then on.
            raise KeyboardInterrupt(
                f"Stopped. Continue with --resume {stage.folder.whole.path}"
            ) from None
        except TrainingSpikeException as error:
            raise CovnetError(f"SpikeDetection has stopped the training. {error}") from error
        except MisconfigurationException as error:
            raise CovnetError(f"The trainer's settings do not work here: {error}") from error
        files = trainer.strategy.checkpoint_io
        assert isinstance(files, SafeCheckpointIO)
        ranks.on_first(files.wait)
        if not task.history:
            ranks.fail("No step was trained. Raise trainer.limit_train_batches.")
        log.info("Best epoch: %d of %d", task.best["epoch"] + 1, len(task.history))
        return task.model if options["fast_dev_run"] else read_model(stage.folder.best)

    def _restore_what_was_found(self, data: SliceData) -> None:
        """Go on with the learning rate and the batch size of Lightning's finders."""
        if any(
            isinstance(one, FINDERS) for one in listed(self.stage.settings.trainer["callbacks"])
        ):
            checkpoint = read_checkpoint(self.stage.folder.last)
            self.stage.task.lr = checkpoint["hyper_parameters"]["optimizer"]["lr"]
            data.batch_size = checkpoint["history"][-1]["batch_size"]
