"""The training loop's parts that every task shares."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from pytorch_lightning import LightningModule
from torch import Tensor, nn
from torch.optim.lr_scheduler import ReduceLROnPlateau

from covnet import ranks
from covnet.data.batches import Batch
from covnet.data.module import SliceData
from covnet.models.branch import Extractors
from covnet.training.checkpoint import HEADER
from covnet.training.hardware import Runtime
from covnet.training.optimizer import Optimization
from covnet.training.trained import Masker, Predictor

_CHECK_EVERY = 50  # steps; reading the loss makes the CPU wait for the GPU


def by_row(results: list[tuple[np.ndarray, np.ndarray]]) -> tuple[np.ndarray, np.ndarray]:
    """Gather (rows, values) batches from all ranks, with each row once and in order."""
    batches = [batch for share in ranks.gather(results) for batch in share]
    rows, first = np.unique(np.concatenate([rows for rows, _ in batches]), return_index=True)
    return rows, np.concatenate([values for _, values in batches])[first]


class Task(LightningModule):
    """Trains `self.model` so that neither a resume nor the number of devices changes the recipe.

    Attributes:
        history: A record of losses and scores for each finished epoch.
    """

    model: Predictor | Masker
    data: SliceData

    def __init__(self, optimizer: Optimization) -> None:
        super().__init__()
        self.optimization = optimizer
        self.history: list[dict[str, float]] = []
        self.seed = 0
        self._losses: list[Tensor] = []
        self._validated: list[tuple[np.ndarray, np.ndarray]] = []
        self._scores: dict[str, float] = {}

    def build(self, data: SliceData, extractors: Extractors) -> Predictor | Masker:
        """Return a new model for data that has been found."""
        raise NotImplementedError

    def prepare(self, data: SliceData, runtime: Runtime, seed: int) -> None:
        """Do what comes between splitting the data and the first step."""
        self.data, self.seed = data, seed
        runtime.place(self)

    def losses(self, batch: Batch) -> Tensor:
        """Return the training loss of each slice."""
        raise NotImplementedError

    def validate(self, batch: Batch) -> Tensor:
        """Return a row for each validation slice: its loss, then whatever `score` needs."""
        raise NotImplementedError

    def score(self, rows: np.ndarray, values: np.ndarray) -> dict[str, float]:
        """Return the validation figures other than the loss."""
        raise NotImplementedError

    def own_rates(self) -> Iterable[tuple[nn.Module, dict[str, float]]]:
        """Yield the modules that have optimiser settings of their own."""
        raise NotImplementedError

    def configure_optimizers(self) -> Any:
        """Return the optimiser and the schedule."""
        rest = dict.fromkeys(p for p in self.parameters() if p.requires_grad)
        groups = []
        for module, settings in self.own_rates():
            if own := [p for p in module.parameters() if p in rest]:
                groups.append({"params": own, **settings})
                for parameter in own:
                    del rest[parameter]
        optimizer = self.optimization.optimizer([{"params": list(rest)}, *groups])
        self._scheduler = self.optimization.scheduler(optimizer, self.trainer.max_epochs or 0)
        # Lightning stores and restores the schedule, but `on_train_epoch_end` steps it.
        schedule = {"scheduler": self._scheduler, "monitor": "val/loss", "strict": False}
        return {"optimizer": optimizer, "lr_scheduler": schedule | {"frequency": 2**62}}

    def reseed(self, *place: int) -> None:
        """Seed torch from the run's seed and a place in the run."""
        torch.manual_seed(int(np.random.SeedSequence([self.seed, *place]).generate_state(1)[0]))

    def training_step(self, batch: Batch, batch_index: int) -> Tensor:
        """Return this rank's share of the global batch's mean loss."""
        # Augmentation and dropout depend on the step alone, so a resume needs no generator state.
        self.reseed(self.current_epoch, batch_index, self.global_rank)
        # DDP averages over ranks, whose shares of the batch may differ in size.
        loss = self.losses(batch).sum() * (ranks.world() / self.data.step_size)
        self._losses.append(loss.detach())
        # The bar reads the loss at every step, which would keep a GPU waiting.
        self.log("train/step_loss", self._losses[-1], prog_bar=self.device.type == "cpu")
        if len(self._losses) % _CHECK_EVERY == 0:
            self._training_loss()
        return loss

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

    def validation_step(self, batch: Batch, batch_index: int) -> None:
        """Keep each slice's results by row, so that none counts twice under DDP."""
        self._validated.append((batch.rows, self.validate(batch).float().cpu().numpy()))

    def on_validation_epoch_end(self) -> None:
        """Score the whole validation part."""
        rows, values = by_row(self._validated)
        self._validated = []
        if not self.trainer.sanity_checking:
            loss = self._finite("validation", float(values[:, 0].mean()))
            scores = {"loss": loss, **self.score(rows, values[:, 1:])}
            self._scores = {f"val/{name}": value for name, value in scores.items()}
            self._report(self._scores)

    def on_train_epoch_end(self) -> None:
        """Record the epoch and step the schedule.

        Lightning steps a plateau schedule after the checkpoint is saved, so a resume would lose
        that step.
        """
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

    def _report(self, figures: dict[str, float]) -> None:
        for name, value in figures.items():
            shown = name.endswith(("val/loss", "auc", "dice"))
            # Every rank holds the same figure, so the maximum leaves it as it is.
            self.log(name, value, prog_bar=shown, sync_dist=True, reduce_fx="max")

    @property
    def best(self) -> dict[str, float]:
        """The epoch with the lowest validation loss, or the last if none was validated."""
        validated = (record for record in self.history if "val/loss" in record)
        return min(validated, key=lambda record: record["val/loss"], default=self.history[-1])

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Add what rebuilds the model, and the history."""
        checkpoint[HEADER] = self.model.header()
        checkpoint["history"] = self.history

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Restore the history."""
        self.history = checkpoint["history"]
