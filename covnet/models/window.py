"""An intensity window that is learnt with the rest of the network."""

import math

import torch
from torch import Tensor, nn

from covnet.models.specs import WindowSpec


class LearnedWindow(nn.Module):
    """Maps grey levels through a sigmoid, so that those outside the window keep a gradient."""

    def __init__(self, start: WindowSpec) -> None:
        super().__init__()
        self.center = nn.Parameter(torch.tensor(float(start.center)))
        self.log_width = nn.Parameter(torch.tensor(math.log(start.width)))

    @property
    def width(self) -> Tensor:
        """The range of grey levels that the slope at the centre would spread from 0 to 1."""
        return self.log_width.exp()

    def forward(self, slices: Tensor) -> Tensor:
        """Return the windowed slices, in [0, 1]."""
        return torch.sigmoid((slices - self.center) * (4 / self.width))
