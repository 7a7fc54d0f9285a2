"""What a user's own part gives for a fixed input, so that an edit to its code is noticed.

The output is compared, and not the source, so that an edited comment does no harm.
"""

from collections.abc import Callable, Mapping

import numpy as np
import torch
from torch import Tensor, nn

Probes = dict[str, list[float]]
"""The outputs of some parts, by a name that a message can show."""

_MOST_VALUES = 2048
_TOLERANCE = 1e-3


def pattern(*shape: int) -> Tensor:
    """Return values in [-1, 1] that look random, and are the same with any version of torch."""
    places = torch.arange(int(np.prod(shape)), dtype=torch.float64, device="cpu")
    return (places * (places % 1009) * 0.37 + 1).sin().float().view(shape)


def probe_images(size: int) -> tuple[Tensor, Tensor]:
    """Return two (2, 1, size, size) images with a slope and a texture, and an oval mask."""
    axis = torch.linspace(-1, 1, size)
    rows, columns = axis[:, None], axis[None]
    images = 0.5 + 0.2 * rows + 0.1 * columns + 0.2 * pattern(2, 1, size, size)
    mask = (rows - 0.1).square() + 2 * columns.square() < 0.6
    return (images * 255).round() / 255, mask.float().expand(2, 1, size, size)


def probe(build: Callable[[], nn.Module], apply: Callable[[nn.Module], Tensor]) -> list[float]:
    """Return a new part's output, in a form that depends on its code and options alone.

    Its parameters, and any buffers that start at random, are replaced by fixed values.

    Args:
        build: Makes the part.
        apply: Gives it a fixed input.
    """
    with torch.random.fork_rng(devices=[]), torch.no_grad(), torch.autocast("cpu", enabled=False):
        torch.default_generator.manual_seed(0)
        part, twin = build().eval(), build()
        buffers = zip(part.buffers(), twin.buffers(), strict=True)
        random_buffers = [buffer for buffer, other in buffers if not torch.equal(buffer, other)]
        for tensor in (*part.parameters(), *random_buffers):
            if nn.parameter.is_lazy(tensor):
                continue
            if not tensor.is_floating_point():
                tensor.zero_()
            elif tensor.dim() < 2:
                tensor.copy_(1 + pattern(*tensor.shape) / 4)
            else:
                tensor.copy_(pattern(*tensor.shape) / max(tensor[:1].numel(), 1) ** 0.5)
        values = apply(part).double().flatten().nan_to_num(0, 0, 0)
    # A long output is folded, so that every value still counts.
    width = min(len(values), _MOST_VALUES)
    folded = nn.functional.pad(values, (0, -len(values) % width)).view(-1, width).sum(0)
    return [float(f"{value:.6g}") for value in folded.tolist()]


def changed_parts(before: Mapping[str, list[float]], now: Mapping[str, list[float]]) -> list[str]:
    """Return the parts that both have, and whose outputs differ by more than rounding."""
    return [name for name in before if name in now and not _agree(before[name], now[name])]


def _agree(before: list[float], now: list[float]) -> bool:
    rounding = _TOLERANCE * float(np.median(np.abs(before))) + 1e-6 * float(np.abs(before).max())
    return len(before) == len(now) and np.allclose(now, before, rtol=_TOLERANCE, atol=rounding)
