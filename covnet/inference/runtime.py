"""The device and precision that this process computes with."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import torch

from covnet.data.batches import Batch
from covnet.errors import CovnetError
from covnet.process import cpu, ranks
from covnet.process.tf32 import without_tf32

T = TypeVar("T")
_AUTOCAST = {"32-true": None, "bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}
_ALIASES = {"32": "32-true", "bf16": "bf16-mixed", "16": "16-mixed"}
_DEVICE_FILES = Path("/dev")


def native_precision(device_type: str) -> str:
    """Return the fastest precision that the hardware computes natively.

    Emulated bf16 is several times slower than fp32, so it is never chosen.
    """
    if device_type == "cuda":
        major, _ = torch.cuda.get_device_capability()
        return "bf16-mixed" if major >= 8 else "16-mixed" if major == 7 else "32-true"
    return "bf16-mixed" if cpu.has_flag("avx512_bf16") else "32-true"


def has_gpu() -> bool:
    """Say whether this process was given an NVIDIA GPU, even one that torch cannot use."""
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        # SLURM writes NoDevFiles for no GPU.
        return visible.strip() not in ("", "-1", "NoDevFiles")
    # torch counts through NVML, which works with an old driver, but a build for CPUs counts none.
    return torch.cuda.device_count() > 0 or any(_DEVICE_FILES.glob("nvidia[0-9]*"))


def _without_gpu() -> CovnetError:
    """Word the cause, which torch gives only when CUDA is started."""
    cause = "torch finds none"
    try:
        torch.cuda.init()
    except (RuntimeError, AssertionError) as error:
        cause = str(error).partition(". ")[0]
    built = f"CUDA {torch.version.cuda}" if torch.version.cuda else "CPUs only"
    return CovnetError(
        f"A GPU was asked for, and torch cannot use one ({cause}). This torch was built for "
        f"{built}. Update the NVIDIA driver, or install a torch for the CUDA version that "
        "nvidia-smi shows (see https://pytorch.org/get-started). To use the CPU, pass the "
        "accelerator cpu, as in --trainer.accelerator=cpu."
    )


def _check_kernels() -> None:
    """Refuse a GPU that is older than all that the installed torch was built for."""
    major, minor = torch.cuda.get_device_capability()
    built = [int("".join(filter(str.isdigit, name))) for name in torch.cuda.get_arch_list()]
    if min(built, default=0) <= 10 * major + minor:
        return
    try:
        torch.ones(1, device="cuda").add(1).cpu()
    except (RuntimeError, AssertionError) as error:
        raise CovnetError(
            f"The installed torch has no kernels for this GPU: it needs compute capability "
            f"{min(built) / 10}, and the GPU has {major}.{minor}. Install a torch that was built "
            "for CUDA 12.6 (see https://pytorch.org/get-started), or pass the accelerator cpu."
        ) from error


@dataclass(frozen=True)
class Runtime:
    """Where and how this process computes."""

    device: torch.device
    precision: str

    def __post_init__(self) -> None:
        on_cpu = self.device.type == "cpu"
        if self.precision not in _AUTOCAST or (self.precision == "16-mixed" and on_cpu):
            raise CovnetError(
                f"trainer.precision cannot be {self.precision} here. Choose 32-true, bf16-mixed "
                "or, on a GPU, 16-mixed: the weights and descriptors need full precision."
            )

    @classmethod
    def choose(cls, accelerator: str = "auto", precision: str | int | None = None) -> "Runtime":
        """Return the first device of a kind, by default in the precision that suits it."""
        # Apple's MPS lacks the float64 that descriptors and scaling need.
        if accelerator not in ("auto", "cpu", "gpu", "cuda"):
            raise CovnetError(f"The accelerator is {accelerator!r}; it can be auto, cpu or gpu.")
        on_gpu = accelerator != "cpu" and torch.cuda.is_available()
        if accelerator in ("gpu", "cuda") and not on_gpu:
            raise _without_gpu()
        if on_gpu:
            _check_kernels()
        device = torch.device("cuda", 0) if on_gpu else torch.device("cpu")
        chosen = str(precision or native_precision(device.type))
        return cls(device, _ALIASES.get(chosen, chosen))

    @contextmanager
    def inference(self) -> Iterator[None]:
        """Compute without gradients, in the run's precision."""
        dtype = _AUTOCAST[self.precision]
        autocast = torch.autocast(self.device.type, dtype, enabled=dtype is not None)
        with torch.no_grad(), autocast, without_tf32():
            yield

    def apply(self, step: Callable[..., T], batch: Batch) -> T:
        """Call a model's method on a batch's inputs, on the device and without gradients."""
        with self.inference():
            return step(*batch.on(self.device).inputs)

    def place(self, model: torch.nn.Module) -> None:
        """Move a model to the device, in the channels-last layout that convolutions prefer."""
        model.to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def __str__(self) -> str:
        name = torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else None
        return f"{ranks.world()} × {name or self.device.type.upper()}, precision {self.precision}"
