"""The training loop's parts that every task shares."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from pytorch_lightning import LightningModule
from torch import Tensor, nn
from torch.optim.lr_scheduler import ReduceLROnPlateau

from covnet import ranks
from covnet.data.batches import Batch, derived_seed
from covnet.data.module import SliceData
from covnet.data.needs import Augment, Needs
from covnet.errors import CovnetError
from covnet.inference.checkpoints import header_of, load
from covnet.inference.loop import Rows, by_row
from covnet.inference.predictor import Model, Predictor, needs_of
from covnet.inference.runtime import Runtime
from covnet.storage.checkpoint import HEADER
from covnet.training.optimizer import Optimization
from covnet.training.plugins import check_activations

_CHECK_EVERY = 50  # steps; reading the loss makes the CPU wait for the GPU


class Task(LightningModule):
    """Trains a model so that neither a resume nor the number of devices changes the recipe.

    It runs under any Trainer, with a `SliceData` as its DataModule.

    Attributes:
        model: The torch model, which is all that a checkpoint needs to predict.
        seed: Decides the batches' order, augmentation and dropout. It starts as torch's own.
        history: A record of losses and metrics for each finished epoch.
    """

    kind: type[Model]
    """The class of its model."""
    metrics: tuple[str, ...]
    """What `score` gives."""

    def __init__(
        self, model: Model, optimizer: Optimization, augment: Augment | None, compile: bool
    ) -> None:
        super().__init__()
        known = [f"val/{name}" for name in ("loss", *self.metrics)]
        if optimizer.monitor not in known:
            raise CovnetError(f"model.optimizer.monitor is one of: {', '.join(known)}.")
        optimizer.optimizer([{"params": [torch.zeros(1, 1)]}], fused=False)  # refuses bad settings
        self.model, self.optimization, self._compiles = model.train(), optimizer, compile
        # Within a tuple, kornia's modules stay out of the checkpoint and keep their mode.
        self._augment = (augment,)
        self.seed = torch.initial_seed() % 2**32
        self.history: list[dict[str, float]] = []
        self._losses: list[Tensor] = []
        self._assessed: list[Rows] = []
        self._scores: dict[str, float] = {}

    @classmethod
    def load_from_checkpoint(cls, checkpoint_path: str | Path, **settings: Any) -> Self:  # type: ignore[override]
        """Return a task around a trained model. Unlike Lightning's, this imports nothing."""
        model = load(checkpoint_path, settings.pop("extractors", {}))
        if not isinstance(model, cls.kind):
            raise CovnetError(f"{checkpoint_path} is not the model of a {cls.__name__}.")
        own: dict[str, Any] = {"classes": model.classes} if isinstance(model, Predictor) else {}
        return cls(start=model, **settings | own)  # type: ignore[call-arg]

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
    def rescaled_batches(self) -> float:
        """The batches of the training set that pass through the model before each validation."""
        return 0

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

    def networks(self) -> Iterable[nn.Module]:
        """Yield the trained modules that are large enough to be worth compiling."""
        raise NotImplementedError

    def own_rates(self) -> Iterable[tuple[nn.Module, dict[str, float]]]:
        """Yield the modules that have optimiser settings of their own."""
        raise NotImplementedError

    def setup(self, stage: str) -> None:
        """Agree on one seed, and take the memory layout that convolutions prefer."""
        self.seed = ranks.on_first(lambda: self.seed)
        self.model.to(memory_format=torch.channels_last)

    def on_fit_start(self) -> None:
        """Check that no plugin has damaged the model, and that it can be saved."""
        header_of(self.model)
        check_activations(self.model)
        for network in self.networks() if self._compiles else ():
            network.compile()  # in place, so that its weights keep their names

    def configure_optimizers(self) -> Any:
        """Return the optimiser and the schedule."""
        rest = dict.fromkeys(p for p in self.parameters() if p.requires_grad)
        groups = []
        for module, settings in self.own_rates():
            if own := [p for p in module.parameters() if p in rest]:
                groups.append({"params": own, **settings})
                for parameter in own:
                    del rest[parameter]
        groups.insert(0, {"params": list(rest)})
        optimizer = self.optimization.optimizer(groups, fused=self._can_fuse)
        self._scheduler = self.optimization.scheduler(optimizer, self.trainer.max_epochs or 0)
        # Lightning stores and restores the schedule, but `on_train_epoch_end` steps it.
        schedule = {"scheduler": self._scheduler, "monitor": "val/loss", "strict": False}
        return {"optimizer": optimizer, "lr_scheduler": schedule | {"frequency": 2**62}}

    @property
    def _can_fuse(self) -> bool:
        """In mixed precision, Lightning refuses to clip the gradients of a fused optimiser."""
        return not self.trainer.gradient_clip_val

    def optimizer_step(self, epoch: int, batch_idx: int, optimizer: Any, *closure: Any) -> None:
        """Take a step. During warm-up its rates are lowered, unseen by the schedule."""
        done = epoch + (batch_idx + 1) / self.trainer.num_training_batches
        rates = [(group, group["lr"]) for group in optimizer.param_groups]
        for group, rate in rates if done < self.optimization.warmup else ():
            group["lr"] = rate * done / self.optimization.warmup
        super().optimizer_step(epoch, batch_idx, optimizer, *closure)
        for group, rate in rates:
            group["lr"] = rate

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        """Return this rank's share of the global batch's mean loss."""
        # Dropout depends on the step alone, so a resume needs no generator state.
        torch.manual_seed(derived_seed(self.seed, self.current_epoch, batch_idx, self.global_rank))
        # DDP averages over ranks, whose shares of the batch may differ in size.
        loss = self.losses(batch).sum() * (ranks.world() / self._step_size)
        self._losses.append(loss.detach())
        # The bar reads the loss at every step, which would keep a GPU waiting.
        on_cpu = self.device.type == "cpu"
        self.log("train/step_loss", self._losses[-1], prog_bar=on_cpu, batch_size=len(batch.rows))
        if len(self._losses) % _CHECK_EVERY == 0:
            self._training_loss()
        return loss

    def on_train_start(self) -> None:
        """Look up the global batch size once."""
        self._step_size = self.data.step_size

    def _training_loss(self) -> float:
        loss = ranks.total(torch.stack(self._losses).mean()) / ranks.world()
        return self._finite("training", loss.item())

    def _finite(self, part: str, loss: float) -> float:
        if not math.isfinite(loss):
            kept = "The checkpoints of earlier epochs are intact. " if self.history else ""
            ranks.fail(
                f"The {part} loss became {loss} in epoch {self.current_epoch + 1}. {kept}"
                "Start a new run with a lower --model.optimizer.lr, or --trainer.precision=32-true."
            )
        return loss

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        """Keep each slice's results by row, so that none counts twice under DDP."""
        self._assessed.append([batch.rows, *(t.float().cpu().numpy() for t in self.assess(batch))])

    def test_step(self, batch: Batch, batch_idx: int) -> None:
        """Do as in validation."""
        self.validation_step(batch, batch_idx)

    def on_validation_epoch_end(self) -> None:
        """Score the whole validation set."""
        if not self.trainer.sanity_checking:
            self._scores = self._scored("val")
            self._report(self._scores)
        self._assessed = []

    def on_test_epoch_end(self) -> None:
        """Score the whole test set."""
        self._report(self._scored("test"))
        self._assessed = []

    def _scored(self, part: str) -> dict[str, float]:
        rows, losses, *values = by_row(ranks.gather(self._assessed))
        loss = self._finite("test" if part == "test" else "validation", float(losses.mean()))
        scores = {"loss": loss, **self.score(rows, *values)}
        return {f"{part}/{name}": value for name, value in scores.items()}

    def on_train_epoch_end(self) -> None:
        """Record the epoch and step the schedule.

        Lightning steps a plateau schedule after the checkpoint is saved, so a resume would lose
        that step.
        """
        record = {}
        if self._losses:
            rate = float(self._scheduler.optimizer.param_groups[0]["lr"])
            record = {"train/loss": self._training_loss(), "lr": rate}
        self.history.append({"epoch": len(self.history), **record, **self._scores})
        if not isinstance(self._scheduler, ReduceLROnPlateau):
            self._scheduler.step()
        elif self._scores:
            self._scheduler.step(self._scores["val/loss"])
        if "val/loss" in self.best:
            record["val/best_loss"] = self.best["val/loss"]
        self._report(record)
        self._losses, self._scores = [], {}

    def _report(self, metrics: dict[str, float]) -> None:
        for name, value in metrics.items():
            shown = name.endswith(("val/loss", "auc", "dice"))
            # Every rank holds the same value, so the maximum leaves it as it is.
            self.log(name, value, prog_bar=shown, sync_dist=True, reduce_fx="max")

    @property
    def best(self) -> dict[str, float]:
        """The epoch that the monitored metric prefers, or the last if none was validated."""
        name = self.optimization.monitor
        sign = 1 if name == "val/loss" else -1
        validated = (record for record in self.history if name in record)
        return min(
            validated, key=lambda r: (sign * r[name], r["val/loss"]), default=self.history[-1]
        )

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Add what rebuilds the model, and the history."""
        checkpoint[HEADER] = header_of(self.model)
        checkpoint["history"] = self.history

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Restore the history, and keep the optimiser fit for today's gradient clipping."""
        self.history = checkpoint.get("history", [])
        for state in checkpoint.get("optimizer_states", []):
            for group in state["param_groups"]:
                group.update(self.optimization.fusing(allowed=self._can_fuse))
