"""What a task adds when one of Lightning's callbacks averages its weights."""

from collections.abc import Iterable
from typing import Any

from pytorch_lightning import Callback, LightningModule, Trainer
from pytorch_lightning.callbacks import StochasticWeightAveraging
from torch import Tensor, nn


class KeepFixedTensors(Callback):
    """Restores the tensors that training must not change, wherever averaging has touched them.

    The callbacks treat all tensors alike. An average of equal numbers is off by rounding, which
    turns the index of a selected feature into its neighbour. And `StochasticWeightAveraging` resets
    the statistics of frozen batch norm layers, which are never measured again.

    Args:
        modules: The modules whose own tensors are fixed.
    """

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._modules = set(modules)
        self._tensors: dict[str, Tensor] = {}

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Copy the tensors."""
        named = pl_module.named_modules(remove_duplicate=False)
        prefixes = {name for name, module in named if module in self._modules}
        self._tensors = {
            name: tensor.clone()
            for name, tensor in pl_module.state_dict().items()
            if name.rpartition(".")[0] in prefixes
        }

    def _restore(self, trainer: Trainer, pl_module: LightningModule) -> None:
        state = pl_module.state_dict()
        for name, tensor in self._tensors.items():
            state[name].copy_(tensor)

    on_train_epoch_start = on_validation_epoch_start = on_train_end = _restore

    def on_save_checkpoint(self, trainer: Trainer, pl_module: Any, checkpoint: Any) -> None:
        """Put the tensors into the averaged weights of a checkpoint."""
        checkpoint["state_dict"] = checkpoint["state_dict"] | self._tensors
        # In torch 2.7, SWALR's state holds a method, which covnet would refuse to load.
        of_callbacks = (
            state.get("scheduler_state") for state in checkpoint.get("callbacks", {}).values()
        )
        for state in filter(None, (*checkpoint.get("lr_schedulers", ()), *of_callbacks)):
            state.pop("anneal_func", None)

    def teardown(self, *_: Any, **__: Any) -> None:
        """Free the copies."""
        self._tensors = {}


def final_averaging(trainer: Trainer) -> StochasticWeightAveraging | None:
    """Return the callback that will replace the weights by their average when training ends."""
    callbacks = trainer.callbacks  # type: ignore[attr-defined]
    return next((one for one in callbacks if isinstance(one, StochasticWeightAveraging)), None)


def has_averaged(trainer: Trainer) -> bool:
    """Say, when training ends, whether the weights have just been replaced by their average."""
    if (averaging := final_averaging(trainer)) is None:
        return False
    is_complete = trainer.max_epochs == -1 or trainer.current_epoch > averaging.swa_end
    return is_complete and averaging.state_dict()["latest_update_epoch"] >= 0
