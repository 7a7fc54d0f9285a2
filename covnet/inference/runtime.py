"""The device and precision that this process computes with."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import torch

from covnet import ranks
from covnet.errors import CovnetError

_AUTOCAST = {"32-true": None, "bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}
_ALIASES = {"32": "32-true", "bf16": "bf16-mixed", "16": "16-mixed"}
_CPU_INFO = Path("/proc/cpuinfo")


def native_precision(device_type: str) -> str:
    """Return the fastest precision that the hardware computes natively.

    Emulated bf16 is several times slower than fp32, so it is never chosen.
    """
    if device_type == "cuda":
        major, _ = torch.cuda.get_device_capability()
        return "bf16-mixed" if major >= 8 else "16-mixed" if major == 7 else "32-true"
    with suppress(OSError):
        if "avx512_bf16" in _CPU_INFO.read_text(encoding="utf-8"):
            return "bf16-mixed"
    return "32-true"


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
            raise CovnetError(
                "A GPU was asked for, and torch finds none. Change --trainer.accelerator and "
                "--trainer.devices."
            )
        if on_gpu:
            _check_kernels()
        device = torch.device("cuda", 0) if on_gpu else torch.device("cpu")
        chosen = str(precision or native_precision(device.type))
        return cls(device, _ALIASES.get(chosen, chosen))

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
