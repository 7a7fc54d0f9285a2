"""A histogram per image."""

import torch
from torch import Tensor


def histogram(index: Tensor, bins: int, weights: Tensor | None = None) -> Tensor:
    """Count the bin numbers of each image, or sum their weights.

    Args:
        index: ``(B, ...)`` int32 bin numbers in ``[0, bins)``. It is overwritten.
        bins: Bins per image.
        weights: Of the same shape as ``index``.

    Returns:
        ``(B, bins)``: int64 counts, or sums of the weights' type.
    """
    total = index.shape[0] * bins
    starts = torch.arange(0, total, bins, dtype=index.dtype, device=index.device)
    flat = index.flatten(1).add_(starts[:, None]).flatten()
    values = None if weights is None else weights.flatten()
    # bincount is the faster, but its length depends on the data, which a compiler cannot trace,
    # and for which a GPU would make the CPU wait. Nor has it a gradient.
    is_traced = torch.compiler.is_compiling() or (values is not None and values.requires_grad)
    if not is_traced and flat.device.type == "cpu":
        sums = torch.bincount(flat, values, minlength=total)
    else:
        # In float64 the order in which a GPU's threads add cannot show in a float32 result.
        terms = torch.ones_like(flat, dtype=torch.int64) if values is None else values.double()
        sums = terms.new_zeros(total).scatter_add(0, flat.long(), terms)
    return sums.view(-1, bins).to(torch.int64 if weights is None else weights.dtype)
