"""The training loop's parts that every task shares."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, is_dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import torch
import yaml
from pytorch_lightning import Callback, LightningModule
from pytorch_lightning.callbacks import ModelPruning
from torch import Tensor, nn

from covnet.compat.checkpoints import upgrade
from covnet.compat.settings import training_settings
from covnet.data.batches import Batch, derived_seed
from covnet.data.module import SliceData
from covnet.data.needs import Augment, Needs
from covnet.errors import CovnetError
from covnet.inference.checkpoints import header_of, model_in
from covnet.inference.loop import Rows, by_row
from covnet.inference.predictor import Model, needs_of
from covnet.inference.runtime import Runtime
from covnet.process import ranks
from covnet.storage.checkpoint import HEADER, PREFIX, is_storable, read_checkpoint
from covnet.storage.ownership import TRAINING_SET, run_of, training_key
from covnet.storage.run_folder import RunFolder, read_stored
from covnet.training.averaging import KeepFixedTensors, has_averaged
from covnet.training.compatibility import AVERAGERS, check_callbacks
from covnet.training.history import AVERAGED, Record, badness, best_record
from covnet.training.optimizer import Optimization, Schedule
from covnet.training.plugins import check_activations

# Reading the loss makes the CPU wait for the GPU, so it is read once in this many steps.
_CHECK_EVERY = 50


class Task(LightningModule):
    """Trains a model so that neither a resume nor the number of devices changes the recipe.

    It runs under any Trainer, with a `SliceData` as its DataModule.

    Args:
        model: The torch model, which is all that a checkpoint needs to predict.
        augment: Changes the training batches.
        pretrained_parts: The names of the parts that start from trained weights.
        **settings: The arguments of the subclass that say how it trains. They become `hparams`,
            and include `optimizer` and `compile`.

    Attributes:
        seed: Decides the batches' order, augmentation and dropout. It starts as torch's own.
        history: A record of losses and metrics for each finished epoch.
        training_set: A digest of the slices that it was last trained on.
        is_averaged: Whether training has ended with the weights replaced by their average.
        has_improved: Whether the latest validation was the best so far.
    """

    kind: ClassVar[type[Model]]
    """The class of its model."""
    metrics: ClassVar[tuple[str, ...]]
    """What `score` gives."""
    setting_classes: ClassVar[Mapping[str, type]]
    """The dataclass of each argument that `hparams` holds as a dict."""

    def __init__(
        self,
        model: Model,
        augment: Augment | None,
        pretrained_parts: Iterable[str],
        /,
        **settings: Any,
    ) -> None:
        super().__init__()
        self.optimization: Optimization = settings["optimizer"]
        monitors = [f"val/{name}" for name in ("loss", *self.metrics)]
        if self.optimization.monitor not in monitors:
            raise CovnetError(f"model.optimizer.monitor is one of: {', '.join(monitors)}.")
        plain = {
            name: asdict(value) if is_dataclass(value) and not isinstance(value, type) else value
            for name, value in settings.items()
        }
        if unstorable := [name for name, value in plain.items() if not is_storable(value)]:
            raise CovnetError(
                f"A checkpoint could not store model.{unstorable[0]}. Its options can be numbers, "
                "text, tensors, and lists or dicts of these."
            )
        self.save_hyperparameters(plain)
        self.model, self.pretrained_parts = model.train(), list(pretrained_parts)
        # Within a tuple, kornia's modules stay out of the checkpoint and keep their mode.
        self._augment = (augment,)
        self.seed = torch.initial_seed() % 2**32
        self.history: list[Record] = []
        self.training_set: str | None = None
        self.has_improved = False
        self._has_fit_started = self.is_averaged = False
        self._batch_results: list[Rows] = []
        self._start_epoch()

    def _start_epoch(self) -> None:
        self._step_losses: list[Tensor] = []
        self._batches_done = 0
        self._epoch_record: Record = {}

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls, checkpoint_path: str | Path, map_location: Any = None, **settings: Any
    ) -> Self:
        """Return the task that wrote a checkpoint. Unlike Lightning's, this imports nothing.

        Args:
            checkpoint_path: A checkpoint or a run's folder.
            map_location: The device for the task. By default the CPU.
            **settings: Arguments that replace the stored ones, such as `optimizer`.
        """
        path = RunFolder.checkpoint_of(checkpoint_path)
        checkpoint = read_checkpoint(path)
        if type(model := model_in(checkpoint, path)) is not cls.kind:
            raise CovnetError(f"{checkpoint_path} is not the model of a {cls.__name__}.")
        if "hyper_parameters" not in checkpoint and (run := run_of(path)):
            checkpoint |= training_settings(read_stored(run.config, yaml.safe_load))
        stored = {
            name: cls.setting_classes[name](**value)
            if value and name in cls.setting_classes
            else value
            for name, value in checkpoint.get("hyper_parameters", {}).items()
        }
        task = cls.from_model(model, **stored | settings)
        task.training_set = checkpoint.get(TRAINING_SET)
        task.pretrained_parts = checkpoint.get("pretrained_parts", [])
        return task.to(map_location or "cpu")

    @classmethod
    def from_model(cls, model: Any, **settings: Any) -> Self:
        """Return a task that goes on with a trained model."""
        raise NotImplementedError

    @cached_property
    def needs(self) -> Needs:
        """What the model asks of its DataModule."""
        return replace(needs_of(self.model), augment=self._augment[0], any_window=None)

    @property
    def data(self) -> SliceData:
        """The Trainer's DataModule."""
        if not isinstance(data := getattr(self.trainer, "datamodule", None), SliceData):
            raise CovnetError("Give the Trainer a DataModule from covnet.data.sets, not loaders.")
        return data

    @property
    def runtime(self) -> Runtime:
        """The Trainer's device and precision."""
        return Runtime(self.trainer.strategy.root_device, self.trainer.precision)

    @property
    def lr(self) -> float:
        """The learning rate of the weights that are not pretrained. `Tuner.lr_find` sets it."""
        return self.optimization.lr

    @lr.setter
    def lr(self, value: float) -> None:
        self.optimization = replace(self.optimization, lr=value)
        self.hparams["optimizer"] = asdict(self.optimization)

    @property
    def scaler_batch_count(self) -> float:
        """The number of batches on which the scaling is measured before each validation."""
        return 0

    @property
    def best(self) -> Record:
        """The record of the epoch whose weights a run keeps."""
        return best_record(self.history, self.optimization.monitor)

    def forward(self, slices: Tensor) -> Tensor:
        """Return the logits of (N, 1, H, W) slices in [0, 1], of any size."""
        logits: Tensor = self.model(slices)
        return logits

    def losses(self, batch: Batch) -> Tensor:
        """Return the training loss of each slice."""
        raise NotImplementedError

    def assess(self, batch: Batch) -> Sequence[Tensor]:
        """Return each validation or test slice's loss, and then the values that `score` takes."""
        raise NotImplementedError

    def score(self, rows: np.ndarray, *values: np.ndarray) -> dict[str, float]:
        """Return the metrics of some rows, other than the loss."""
        raise NotImplementedError

    def prepare_training(self) -> None:
        """Do what must precede the first training step, once the model is on its device."""

    def compile_model(self) -> None:
        """Compile the model in place, so that its weights keep their names."""
        raise NotImplementedError

    def special_rates(self) -> Iterable[tuple[nn.Module, dict[str, float]]]:
        """Yield the modules that have optimiser settings of their own."""
        raise NotImplementedError

    def fixed_modules(self) -> list[nn.Module]:
        """Return the modules whose own tensors training must not change."""
        return []

    def check_callbacks(self, callbacks: Iterable[Callback], devices: int) -> None:
        """Refuse a callback that cannot work with this task."""
        check_callbacks(self, set(self.fixed_modules()), callbacks, devices)

    def configure_callbacks(self) -> list[Callback]:
        """Check the Trainer's callbacks, and protect the fixed tensors from any that averages."""
        callbacks = self.trainer.callbacks  # type: ignore[attr-defined]
        if self.trainer.state.fn != "fit":
            return []
        self.check_callbacks(callbacks, self.trainer.world_size)
        is_averaging = any(isinstance(callback, AVERAGERS) for callback in callbacks)
        return [KeepFixedTensors(self.fixed_modules())] if is_averaging else []

    def setup(self, stage: str) -> None:
        """Agree on one seed, and take the memory layout that convolutions prefer."""
        self.seed = ranks.on_first(lambda: self.seed)
        # torch's pruning flattens the weights in a way that needs the plain layout.
        callbacks = self.trainer.callbacks  # type: ignore[attr-defined]
        prunes = any(isinstance(callback, ModelPruning) for callback in callbacks)
        self.model.to(memory_format=torch.contiguous_format if prunes else torch.channels_last)
        if stage == "fit":  # On a resume, `on_load_checkpoint` replaces this history later.
            self.history = self.history[: self.trainer.current_epoch]
            self._has_fit_started = self.is_averaged = False
            self._start_epoch()

    def configure_optimizers(self) -> Any:
        """Return the optimiser and the schedule."""
        remaining = dict.fromkeys(p for p in self.parameters() if p.requires_grad)
        groups = []
        for module, settings in self.special_rates():
            if parameters := [p for p in module.parameters() if p in remaining]:
                groups.append({"params": parameters, **settings})
                for parameter in parameters:
                    del remaining[parameter]
        groups.insert(0, {"params": list(remaining)})
        optimizer = self.optimization.optimizer(groups, fused=self._can_fuse)
        if self.optimization.schedule == "cosine" and (self.trainer.max_epochs or 0) < 1:
            raise CovnetError("A cosine schedule needs --trainer.max_epochs.")
        interval = "step" if self.optimization.warmup else "epoch"
        schedule = {"scheduler": Schedule(optimizer, self._rate_factor), "interval": interval}
        self._configured_lr = self.lr
        return {"optimizer": optimizer, "lr_scheduler": schedule}

    @property
    def _can_fuse(self) -> bool:
        """In mixed precision, Lightning refuses to clip the gradients of a fused optimiser."""
        return not self.trainer.gradient_clip_val

    def _rate_factor(self) -> float:
        """Return the factor on the learning rates for the next optimiser step."""
        trainer, batches = self.trainer, self.trainer.num_training_batches
        # This count has moved on at the end of an epoch, when `current_epoch` has not yet.
        epoch, done = trainer.fit_loop.epoch_progress.current.processed, self._batches_done  # type: ignore[attr-defined]
        if done >= batches:
            epoch, done = epoch + 1, 0
        share = min((done + trainer.accumulate_grad_batches) / max(batches, 1), 1)
        return self.optimization.rate_factor(epoch, share, trainer.max_epochs or 0, self.history)

    def _update_rates(self) -> None:
        """Compute the learning rates again, after a validation or a resume."""
        for config in self.trainer.lr_scheduler_configs:
            if isinstance(config.scheduler, Schedule):
                config.scheduler.step()

    def on_fit_start(self) -> None:
        """Check that no plugin has damaged the model and that it can be saved, and prepare it."""
        header_of(self.model)
        check_activations(self.model)
        if self.lr != getattr(self, "_configured_lr", self.lr):  # A LearningRateFinder has set it.
            self.trainer.strategy.setup_optimizers(self.trainer)
        self.prepare_training()
        if self.hparams["compile"]:
            self.compile_model()
        self._has_fit_started = True

    @property
    def _is_tuning(self) -> bool:
        """Whether Lightning's Tuner is trying some steps, which it does before `on_fit_start`."""
        return self.trainer.state.fn == "fit" and not self._has_fit_started

    def on_train_start(self) -> None:
        """Note the training set and the global batch size, and set the first learning rate."""
        if self._is_tuning:
            self.prepare_training()
        self._step_size = self.data.step_size
        self.training_set = training_key(self.data.cohort.table)
        self._update_rates()

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor | None:
        """Return this rank's share of the global batch's mean loss."""
        # Dropout depends on the step alone, so a resume needs no generator state.
        torch.manual_seed(derived_seed(self.seed, self.current_epoch, batch_idx, self.global_rank))
        # DDP averages over ranks, whose shares of the batch may differ in size.
        loss = self.losses(batch).sum() * (ranks.world() / self._step_size)
        self._step_losses.append(step_loss := loss.detach())
        self._batches_done = batch_idx + 1
        # The bar reads the loss at every step, which would keep a GPU waiting.
        on_cpu = self.device.type == "cpu"
        self.log("train/step_loss", step_loss, prog_bar=on_cpu, batch_size=len(batch.rows))
        if len(self._step_losses) % _CHECK_EVERY == 0:
            self._training_loss()
        return loss

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        """Note the learning rate and the batch size that are really used."""
        if not self._step_losses:  # A fitted head takes no step.
            return
        self._epoch_record |= {
            "lr": float(optimizer.param_groups[0]["lr"]),
            "batch_size": self._step_size,
            "accumulated_batches": self.trainer.accumulate_grad_batches,
        }
        if self.optimization.schedule == "cosine":  # A resume can change its length.
            self._epoch_record["planned_epochs"] = self.trainer.max_epochs or 0

    def _training_loss(self) -> float:
        loss = ranks.total(torch.stack(self._step_losses).mean()) / ranks.world()
        return self._finite("training", loss.item())

    def _finite(self, part: str, loss: float) -> float:
        if not (math.isfinite(loss) or self._is_tuning):
            kept = "The checkpoints of earlier epochs are intact. " if self.history else ""
            ranks.fail(
                f"The {part} loss became {loss} in epoch {self.current_epoch + 1}. {kept}"
                "Start a new run with a lower --model.optimizer.lr, or --trainer.precision=32-true."
            )
        return loss

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        """Keep each slice's results by row, so that none counts twice under DDP."""
        values = (tensor.float().cpu().numpy() for tensor in self.assess(batch))
        self._batch_results.append([batch.rows, *values])

    def test_step(self, batch: Batch, batch_idx: int) -> None:
        """Do as in validation."""
        self.validation_step(batch, batch_idx)

    def on_validation_epoch_end(self) -> None:
        """Score the whole validation set, and note whether these weights are the best so far."""
        self.has_improved = False
        if self.trainer.sanity_checking or self._is_tuning:
            self._batch_results = []
            return
        self._report(scores := self._scored("val"))
        if self.trainer.state.fn != "fit":
            return
        if self.is_averaged:
            self.history[-1] = self.history[-1] | scores
            self.has_improved = True
            return
        monitor = self.optimization.monitor
        if self._step_losses:
            self._training_loss()  # Weights with an infinite training loss must not be saved.
        # An epoch with several validations is recorded by its best one.
        now, so_far = badness(scores, monitor), badness(self._epoch_record, monitor)
        if now < so_far or monitor not in self._epoch_record:
            self._epoch_record |= scores
        self.has_improved = now < min([so_far, *(badness(r, monitor) for r in self.history)])

    def on_test_epoch_end(self) -> None:
        """Score the whole test set."""
        self._report(self._scored("test"))

    def _scored(self, part: str) -> Record:
        results, self._batch_results = self._batch_results, []
        rows, losses, *values = by_row(ranks.gather(results))
        loss = self._finite("test" if part == "test" else "validation", float(losses.mean()))
        scores = {"loss": loss, **self.score(rows, *values)}
        return {f"{part}/{name}": value for name, value in scores.items()}

    def on_train_epoch_end(self) -> None:
        """Record the epoch."""
        shown = {}
        if self._step_losses:
            shown = {"train/loss": self._training_loss()}
            shown["lr"] = self._epoch_record.get("lr", self.lr)
        if self._step_losses or self._epoch_record:
            self._epoch_record |= shown
            self.history = self._history_with_this_epoch()
        if self.history and "val/loss" in self.best:
            shown["val/best_loss"] = self.best["val/loss"]
        self._report(shown)
        self._start_epoch()
        self._update_rates()

    def _history_with_this_epoch(self) -> list[Record]:
        epoch = self.current_epoch
        return [*self.history[:epoch], {"epoch": epoch, **self._epoch_record}]

    def on_train_end(self) -> None:
        """Validate the weights, if a callback has just replaced them by their average."""
        self.validate_average()

    def validate_average(self) -> None:
        """Validate such weights once, which also measures their scaling and calibrates them."""
        trainer = self.trainer
        if self.is_averaged or not (has_averaged(trainer) and self.history):
            return
        self.is_averaged = True
        self.history[-1] = self.history[-1] | {AVERAGED: 1}
        if trainer.enable_validation:
            trainer.validating = True
            trainer.fit_loop.epoch_loop.val_loop.run()
            trainer.training = True

    def _report(self, metrics: Record) -> None:
        for name, value in metrics.items():
            shown = name.endswith(("val/loss", "auc", "dice"))
            # Every rank holds the same value, so the maximum leaves it as it is.
            self.log(name, value, prog_bar=shown, sync_dist=True, reduce_fx="max")

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Add what rebuilds the model, and the history."""
        checkpoint[HEADER] = header_of(self.model)
        checkpoint["pretrained_parts"] = self.pretrained_parts
        checkpoint[TRAINING_SET] = self.training_set
        is_in_epoch = bool(self._epoch_record)
        checkpoint["history"] = self._history_with_this_epoch() if is_in_epoch else self.history

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Restore the history, and keep the optimiser fit for today's gradient clipping."""
        upgrade(checkpoint[HEADER], checkpoint, PREFIX)  # A stock Trainer reads the file as it is.
        self.history = checkpoint.get("history", [])
        self._start_epoch()
        for state in checkpoint.get("optimizer_states", []):
            for group in state.get("param_groups", ()):
                group.update(self.optimization.fusing(allowed=self._can_fuse))
