"""From `trainer` settings to processes and a Trainer, on a workstation or under SLURM."""

import logging
import os
import signal
import subprocess
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import timedelta
from typing import Any

import torch
from lightning_fabric.plugins.environments import LightningEnvironment, SLURMEnvironment
from lightning_fabric.utilities.exceptions import MisconfigurationException
from pytorch_lightning import Trainer
from pytorch_lightning.strategies import DDPStrategy

from covnet.errors import CovnetError
from covnet.inference.runtime import Runtime, has_gpu
from covnet.process import ranks
from covnet.training.plugins import SyncBatchNorm

log = logging.getLogger(__name__)

Options = dict[str, Any]
"""Keyword arguments of a Trainer."""

# The other ranks wait while the first downloads or lists a dataset.
_TIMEOUT = timedelta(hours=4)
_LIGHTNING_LOGS = ("pytorch_lightning", "lightning_fabric")
_HARMLESS = (
    r"`isinstance\(treespec, LeafSpec\)` is deprecated",
    r"The '(train|val)_dataloader' does not have many workers",
    r"The number of training batches \(\d+\) is smaller than the logging interval",
    r"Precision \S+ is not supported by the model summary",
    r"The `srun` command is available on your system but is not used",
    r"You requested to overfit but enabled",
    r"Found \d+ module\(s\) in eval mode",
)


@contextmanager
def quiet_lightning() -> Iterator[None]:
    """Hide Lightning's tips and progress notes, and its warnings about deliberate choices."""
    logs = {log: log.level for log in map(logging.getLogger, _LIGHTNING_LOGS)}
    with warnings.catch_warnings():
        for message in _HARMLESS:
            warnings.filterwarnings("ignore", message)
        for logger, level in logs.items():
            logger.setLevel(max(level, logging.WARNING))
        try:
            yield
        finally:
            for logger, level in logs.items():
                logger.setLevel(level)


def listed(value: Any) -> list[Any]:
    """Return a Trainer's setting that takes one object or several, as a list."""
    if value is None or isinstance(value, bool):
        return []
    return list(value) if isinstance(value, list) else [value]


def _count(variable: str) -> int:
    return int(value) if (value := os.environ.get(variable, "")).isdigit() else 1


def _launched() -> tuple[int, int] | None:
    """Return the nodes and the processes on each, if torchrun or srun has started several."""
    if "TORCHELASTIC_RUN_ID" in os.environ:
        return _count("GROUP_WORLD_SIZE"), _count("LOCAL_WORLD_SIZE")
    if (tasks := ranks.slurm_tasks()) > 1:
        nodes = _count("SLURM_NNODES")
        return nodes, tasks // nodes
    return None


def _resolve(options: Options) -> tuple[Options, Runtime]:
    """Settle what the user left to the hardware and the launcher."""
    accelerator, launched = options.get("accelerator", "auto"), _launched()
    asked = options.get("devices", "auto") != "auto" or "SLURM_GPUS_ON_NODE" in os.environ
    # Whoever asks for devices on a machine with GPUs means those, even if torch cannot use them.
    if accelerator == "auto" and (asked or launched) and has_gpu():
        accelerator = "gpu"
    runtime = Runtime.choose(accelerator, options.get("precision"))
    on_gpu = runtime.device.type == "cuda"
    options = options | {"accelerator": runtime.device.type, "precision": runtime.precision}
    # A node may be shared, so one device is the default.
    if options.get("devices", "auto") == "auto":
        options["devices"] = launched[1] if launched else 1
    if launched and options.get("num_nodes", 1) == 1:
        options["num_nodes"] = launched[0]
    devices = options["devices"]
    present = torch.cuda.device_count() if on_gpu else os.cpu_count() or 1
    if str(devices).isdigit() and int(devices) > present:
        raise CovnetError(
            f"{devices} device(s) were asked for, and this machine has {present} "
            f"{'GPU(s)' if on_gpu else 'CPU core(s) and no GPU in use'}. "
            "Lower --trainer.devices or change --trainer.accelerator."
        )
    if launched and str(devices).isdigit() and int(devices) != launched[1]:
        raise CovnetError(
            f"{launched[1]} process(es) were started on each node, and --trainer.devices is "
            f"{devices}. Omit that setting, or start one process for each device."
        )
    if not launched and options.get("num_nodes", 1) > 1 and "MASTER_ADDR" not in os.environ:
        raise CovnetError("Several nodes need a launcher. Start the command with srun or torchrun.")
    return options, runtime


def check_allocation(options: Options) -> None:
    """Refuse to train in one process of a SLURM job that has asked for several."""
    tasks = max(_count("SLURM_NTASKS"), _count("SLURM_NTASKS_PER_NODE"))
    in_step = {"SLURM_STEP_ID", "SLURM_STEPID"} & set(os.environ)
    if tasks > 1 and not in_step and not _launched() and options.get("devices", "auto") == "auto":
        raise CovnetError(
            f"This SLURM job has {tasks} tasks, and the command was started without srun. Put "
            "srun before it, or say how many devices to use with --trainer.devices=N."
        )


def make_trainer(options: Options) -> Trainer:
    """Return a Trainer for the user's settings, with batch norm synchronised over the GPUs."""
    options, runtime = _resolve(options)
    plugins = listed(options.get("plugins"))
    options |= {
        "plugins": plugins,
        "sync_batchnorm": False,
        "use_distributed_sampler": False,
        "enable_checkpointing": bool(options.get("callbacks")),
    }
    try:
        with quiet_lightning():
            if "TORCHELASTIC_RUN_ID" not in os.environ and "SLURM_JOB_ID" in os.environ:
                # Lightning takes any SLURM job to have been started by srun. Its own requeue would
                # save in the middle of an epoch, which cannot be resumed exactly.
                plugins.append(
                    SLURMEnvironment(auto_requeue=False) if _launched() else LightningEnvironment()
                )
            trainer = Trainer(**options)
            if isinstance(trainer.strategy, DDPStrategy):
                plugins += [SyncBatchNorm()] if runtime.device.type == "cuda" else []
                options["strategy"] = DDPStrategy(timeout=_TIMEOUT)
                trainer = Trainer(**options)
    except (MisconfigurationException, ValueError, TypeError, RuntimeError, ImportError) as error:
        raise CovnetError(f"The trainer's settings do not work here: {error}") from error
    return trainer


def set_determinism(options: Options) -> None:
    """Follow `trainer.deterministic` from the start of a run, also where it needs no Trainer."""
    if wanted := options["deterministic"]:
        os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
        torch.use_deterministic_algorithms(True, warn_only=wanted == "warn")
    # Determinism would also fill every new tensor with NaN, a debugging aid that costs time.
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]


@quiet_lightning()
def start(options: Options) -> Runtime:
    """Start and connect the processes, so that all can share the work."""
    resolved, runtime = _resolve(options)
    if resolved.get("strategy", "auto") not in ("auto", "ddp"):
        raise CovnetError("trainer.strategy can be auto or ddp; --trainer.devices=N is enough.")
    if (resolved["devices"], resolved.get("num_nodes", 1)) == (1, 1):
        return runtime
    trainer = make_trainer(options | {"logger": False, "callbacks": None})
    strategy = trainer.strategy
    try:
        if strategy.launcher is not None:
            strategy.launcher.launch(lambda: None, trainer=trainer)
    except ValueError as error:
        raise CovnetError(str(error)) from error
    strategy.setup_environment()
    return replace(runtime, device=strategy.root_device)


def batch_job() -> str | None:
    """Return the id of the SLURM batch job that this process is part of, with or without srun."""
    is_interactive = os.environ.get("SLURM_JOB_NAME") in ("bash", "interactive")
    return None if is_interactive else os.environ.get("SLURM_JOB_ID")


def _job_name() -> str | None:
    """Return SLURM's name for this job alone. One task of an array has the id of the whole."""
    array, task = (os.environ.get(f"SLURM_ARRAY_{name}_ID") for name in ("JOB", "TASK"))
    return f"{array}_{task}" if array and task else os.environ.get("SLURM_JOB_ID")


@contextmanager
def requeuing() -> Iterator[None]:
    """Answer SIGUSR1, SLURM's warning of the time limit, by putting the job back in the queue."""
    job, process = _job_name(), os.getpid()
    if not job or threading.current_thread() is not threading.main_thread():
        yield
        return

    def requeue(*_: object) -> None:
        if ranks.rank() > 0 or os.getpid() != process:  # A loader's workers get the signal too.
            return
        log.info("Requeuing job %s. It will continue from its last whole epoch.", job)
        try:
            subprocess.run(["scontrol", "requeue", job], check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            log.info("That failed (%s), so the job goes on.", error)

    before = signal.signal(signal.SIGUSR1, requeue)
    try:
        yield
    finally:
        signal.signal(signal.SIGUSR1, before)
