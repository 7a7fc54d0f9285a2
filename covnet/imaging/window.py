"""From Hounsfield units (HU) to grey levels."""

import numpy as np
import torch
from torch import Tensor

# Level -500 and width 1500.
LUNG_WINDOW = (-1250, 250)
# The lowest value of the CT scale. Anything lower is a scanner's padding around its field of view.
AIR = -1024

# A chunk of this many values stays in the processor's cache from one operation to the next.
_CHUNK = 2**17


def lung_window(hu: Tensor) -> Tensor:
    """Map HU to float32 in [0, 1], as the readers do by default. Below -1024 HU counts as air.

    Example:
        >>> lung_window(torch.tensor([-3024, -1024, -500, 250]))
        tensor([0.1507, 0.1507, 0.5000, 1.0000])
    """
    return _window_(hu.to(torch.float32, copy=True), LUNG_WINDOW)


def window_hu_(values: Tensor, window: tuple[int, int]) -> Tensor:
    """Put contiguous float32 HU into a window in place, and return them as whole int16 HU."""
    # NumPy asks the system for huge pages, which are much faster to fill than torch's.
    hu = torch.from_numpy(np.empty(values.shape, np.int16))
    chunks = zip(values.view(-1).split(_CHUNK), hu.view(-1).split(_CHUNK), strict=True)
    for chunk, hu_chunk in chunks:
        hu_chunk.copy_(chunk.round_().clamp_(AIR, torch.iinfo(torch.int16).max))
        _window_(chunk, window)
    return hu


def _window_(hu: Tensor, window: tuple[int, int]) -> Tensor:
    """Put float32 HU into a window in place."""
    low, high = window
    return hu.clamp_(max(AIR, low), high).sub_(low).div_(high - low)
