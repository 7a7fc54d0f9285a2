"""A histogram of each image that is the same in every run, and needs no sorting.

Parallel threads add to a bin in a different order each time, and a sum of floating-point numbers
depends on that order. torch's deterministic mode therefore sorts all pixels by bin, which is slow.
A sum of integers does not depend on the order, so parallel code adds the weights in fixed point.
"""

from typing import Any

import torch
from torch import Tensor

# An image's weights are scaled so that their sum just fits into this many bits of an int64.
_BITS = 61
# The scale for an image without any weight. Its unit is still a normal float64.
_LEAST_TOTAL = 1e-280


def histogram(index: Tensor, bins: int, weights: Tensor | None = None) -> Tensor:
    """Count the bin numbers of each image, or sum their weights.

    Args:
        index: ``(B, ...)`` whole bin numbers in ``[0, bins)``, of any type.
        bins: Bins per image.
        weights: Of the same shape as ``index``. The result is differentiable with respect to them.

    Returns:
        ``(B, bins)``: int64 counts, or sums of the weights' type.

    Example:
        >>> histogram(torch.tensor([[0, 2, 2]]), 3, torch.tensor([[0.5, 1.0, 0.25]]))
        tensor([[0.5000, 0.0000, 1.2500]])
    """
    index = index.flatten(1).long()
    if weights is None:
        return _add_integers(index, bins, torch.ones_like(index, dtype=torch.int32)).long()
    weights = weights.flatten(1)
    if _adds_in_order(index.device):
        return weights.new_zeros(index.shape[0], bins).scatter_add(1, index, weights)
    sums: Tensor = _FixedPointSums.apply(index, bins, weights)
    return sums


def _adds_in_order(device: torch.device) -> bool:
    """Say whether one thread adds all pixels of an image, as torch and ONNX do on a CPU."""
    is_eager_cpu = device.type == "cpu" and not torch.compiler.is_compiling()
    return is_eager_cpu or torch.compiler.is_exporting()


def _add_integers(index: Tensor, bins: int, terms: Tensor) -> Tensor:
    sums = terms.new_zeros(index.shape[0], bins)
    if torch.compiler.is_compiling() or not torch.are_deterministic_algorithms_enabled():
        return sums.scatter_add_(1, index, terms)
    # In deterministic mode, older versions of torch sort integers too, although nothing needs it.
    mode = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode("default")
    try:
        return sums.scatter_add_(1, index, terms)
    finally:
        torch.set_deterministic_debug_mode(mode)


class _FixedPointSums(torch.autograd.Function):
    """Adds weights as whole multiples of a unit that is at most 2⁻⁶⁰ of their image's total.

    That is finer than float64's rounding of the total. The unit is a power of two, so whole
    weights give exactly whole sums.
    """

    @staticmethod
    def forward(index: Tensor, bins: int, weights: Tensor) -> Tensor:
        total = torch.linalg.vector_norm(weights, 1, dim=1, keepdim=True, dtype=torch.float64)
        unit = (total.clamp_min(_LEAST_TOTAL).log2().ceil() - _BITS).exp2()
        sums: Tensor = _add_integers(index, bins, (weights / unit).long()) * unit
        return sums.to(weights.dtype)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, int, Tensor], output: Tensor) -> None:
        ctx.save_for_backward(inputs[0])

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[None, None, Tensor]:
        return None, None, upstream.gather(1, ctx.saved_tensors[0])
