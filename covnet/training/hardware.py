"""Devices, precision and processes: from `trainer` settings to a Trainer that is right for them."""

import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
from lightning_fabric.plugins.environments.slurm import SLURMEnvironment
from lightning_fabric.utilities.exceptions import MisconfigurationException
from pytorch_lightning import Trainer
from pytorch_lightning.strategies import DDPStrategy

from covnet import ranks
from covnet.errors import CovnetError
from covnet.training.checkpoint import SafeCheckpointIO

_AUTOCAST = {"32-true": None, "bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}
_ALIASES = {"32": "32-true", "bf16": "bf16-mixed", "16": "16-mixed"}
# The other ranks wait while the first downloads a dataset or infers patients.
_PATIENCE = timedelta(hours=4)
_LIGHTNING_LOGS = ("pytorch_lightning", "lightning_fabric")
_HARMLESS = (
    r"`isinstance\(treespec, LeafSpec\)` is deprecated",
    r"The '(train|val)_dataloader' does not have many workers",
    r"The number of training batches \(\d+\) is smaller than the logging interval",
    r"Precision \S+ is not supported by the model summary",
    r"The `srun` command is available on your system but is not used",
)


def native_precision(device_type: str) -> str:
    """Return the fastest precision that the hardware computes natively.

    Emulated bf16 is several times slower than fp32, so it is never chosen.
    """
    if device_type == "cuda":
        major, _ = torch.cuda.get_device_capability()
        return "bf16-mixed" if major >= 8 else "16-mixed" if major == 7 else "32-true"
    if device_type == "cpu" and torch.cpu._is_avx512_bf16_supported():
        return "bf16-mixed"
    return "32-true"


@dataclass(frozen=True)
class Runtime:
    """Where and how this process computes."""

    device: torch.device
    precision: str

    @contextmanager
    def inference(self) -> Iterator[None]:
        """Compute without gradients, in the run's precision."""
        dtype = _AUTOCAST[self.precision]
        with torch.no_grad(), torch.autocast(self.device.type, dtype, enabled=dtype is not None):
            yield

    def place(self, model: torch.nn.Module) -> None:
        """Move a model to the device, in the channels-last layout that convolutions prefer."""
        model.to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def __str__(self) -> str:
        name = torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else None
        return f"{ranks.world()} × {name or self.device.type.upper()}, precision {self.precision}"


@contextmanager
def quiet_lightning() -> Iterator[None]:
    """Hide Lightning's tips and progress notes, and its warnings about deliberate choices."""
    logs = {log: log.level for log in map(logging.getLogger, _LIGHTNING_LOGS)}
    with warnings.catch_warnings():
        for message in _HARMLESS:
            warnings.filterwarnings("ignore", message)
        for log, level in logs.items():
            log.setLevel(max(level, logging.WARNING))
        try:
            yield
        finally:
            for log, level in logs.items():
                log.setLevel(level)


def _launched(*variables: str) -> int:
    """Return a count that torchrun or SLURM has set, or else 1."""
    return next((int(v) for name in variables if (v := os.environ.get(name, "")).isdigit()), 1)


def _resolve(options: dict[str, Any]) -> dict[str, Any]:
    """Settle what the user left to the hardware."""
    options = dict(options)
    accelerator = options.get("accelerator", "auto")
    on_gpu = accelerator in ("gpu", "cuda") or (accelerator == "auto" and torch.cuda.is_available())
    # Apple's MPS lacks the float64 that descriptors and scaling need.
    if not on_gpu and accelerator not in ("auto", "cpu"):
        raise CovnetError(f"trainer.accelerator is {accelerator!r}; it can be auto, cpu or gpu.")
    options["accelerator"] = "cuda" if on_gpu else "cpu"
    if options.get("devices", "auto") == "auto":  # never take all of a shared node's GPUs unasked
        options["devices"] = _launched("LOCAL_WORLD_SIZE", "SLURM_NTASKS_PER_NODE")
        if options.get("num_nodes", 1) == 1:
            options["num_nodes"] = _launched("GROUP_WORLD_SIZE", "SLURM_NNODES")
    devices = options["devices"]
    present = torch.cuda.device_count() if on_gpu else os.cpu_count() or 1
    if not present or (str(devices).isdigit() and int(devices) > present):
        raise CovnetError(
            f"{devices} device(s) were asked for, and this machine has {present} "
            f"{'GPU(s)' if on_gpu else 'CPU core(s) and no GPU in use'}. "
            "Lower --trainer.devices or change --trainer.accelerator."
        )
    precision = str(options.get("precision") or native_precision(options["accelerator"]))
    options["precision"] = _ALIASES.get(precision, precision)
    if options["precision"] not in _AUTOCAST or (options["precision"] == "16-mixed" and not on_gpu):
        raise CovnetError(
            f"trainer.precision cannot be {precision} here. Choose 32-true, bf16-mixed or, on a "
            "GPU, 16-mixed: the weights and descriptors need full precision."
        )
    return options


def make_trainer(options: dict[str, Any]) -> Trainer:
    """Return a Trainer for the user's settings, with safe checkpoints and covnet's own sampling."""
    options = _resolve(options)
    if options.get("strategy", "auto") not in ("auto", "ddp"):
        raise CovnetError("trainer.strategy can be auto or ddp; --trainer.devices=N is enough.")
    plugins = options.get("plugins") or []
    plugins = [*(plugins if isinstance(plugins, list) else [plugins]), SafeCheckpointIO()]
    if SLURMEnvironment.detect() and "TORCHELASTIC_RUN_ID" not in os.environ:
        # Lightning's requeue would save mid-epoch, which cannot be resumed exactly.
        plugins.append(SLURMEnvironment(auto_requeue=False))
    options |= {"plugins": plugins, "use_distributed_sampler": False, "enable_checkpointing": False}
    try:
        with quiet_lightning():
            trainer = Trainer(**options)
            if isinstance(trainer.strategy, DDPStrategy):
                options["strategy"] = DDPStrategy(timeout=_PATIENCE)
                options["sync_batchnorm"] = options["accelerator"] == "cuda"
                trainer = Trainer(**options)
    except (MisconfigurationException, ValueError, TypeError, RuntimeError) as error:
        raise CovnetError(f"The trainer's settings do not work here: {error}") from error
    return trainer


@quiet_lightning()
def start(options: dict[str, Any]) -> Runtime:
    """Start and connect the run's processes, so that all can share the work ahead of training."""
    trainer = make_trainer({**options, "logger": False, "callbacks": None})
    strategy = trainer.strategy
    try:
        if strategy.launcher is not None:
            strategy.launcher.launch(lambda: None, trainer=trainer)
    except ValueError as error:
        raise CovnetError(str(error)) from error
    strategy.setup_environment()
    # Determinism would also fill every new tensor with NaN, a debugging aid that costs time.
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    return Runtime(strategy.root_device, trainer.precision)
