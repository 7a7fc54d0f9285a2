"""SURF interest points (Bay, Ess, Tuytelaars and Van Gool 2008)."""

import math

import torch
from torch import Tensor, nn

from covnet.descriptors.checks import check_counts, check_images, check_positive
from covnet.descriptors.chunks import in_chunks
from covnet.descriptors.constants import constant
from covnet.descriptors.fast_hessian import SMALLEST_SIDE, integrate, strongest_blobs
from covnet.descriptors.histogram import histogram
from covnet.descriptors.precision import grey_planes
from covnet.descriptors.surrogate import with_surrogate

# In units of a point's scale: where wavelets are sampled, their half side, their weights' sigma.
_SAMPLES = [(i, j) for i in range(-5, 6) for j in range(-5, 6) if i * i + j * j < 36]
_HALF_WAVELET = 2
_SIGMA = 2
# The 60° window slides in steps of 5°.
_SECTORS = 72
_WINDOW = 12


def surf(x: Tensor, points: int = 24, octaves: int = 3, threshold: float = 1e-5) -> Tensor:
    """Find the strongest fast-Hessian points, with their scale and orientation.

    The gradient is the true one: how each point would move, grow and turn. Which points are
    chosen, and their order, have none.

    Args:
        x: Images ``(B, 1, H, W)`` in [0, 1], at least 29 pixels a side.
        points: How many to keep.
        octaves: Doublings of scale to search, as far as the image has room for them.
        threshold: The least determinant of the Hessian at a point.

    Returns:
        ``(B, 4 * points)``: x, y and scale in pixels and orientation in radians (from x towards
        y), strongest point first, padded with zeros.

    Example:
        >>> spot = torch.zeros(1, 1, 64, 64)
        >>> spot[..., 27:34, 37:44] = 1
        >>> surf(spot, points=1)[0, :2].round()
        tensor([40., 30.])
    """
    _check_options(points, octaves, threshold)
    check_images(x, "SURF", (SMALLEST_SIDE, SMALLEST_SIDE))

    def describe(planes: Tensor) -> Tensor:
        integral = integrate(planes)
        blobs = strongest_blobs(integral, points, octaves, threshold)
        angles = _orientations(integral, blobs.detach())
        return torch.cat([blobs, angles[..., None]], dim=2).flatten(1).to(planes.dtype)

    # The number of peaks depends on the data, and torch cannot trace that inside a custom gradient.
    if torch.compiler.is_compiling():
        return describe(grey_planes(x))
    # The backward pass runs the detector again, so the forward pass keeps no filter responses.
    return with_surrogate(lambda planes: in_chunks(describe, planes), describe, grey_planes(x))


class SURF(nn.Module):
    """Map ``(B, 1, H, W)`` to ``(B, 4 * points)`` with :func:`surf`.

    Example:
        >>> SURF()(torch.rand(2, 1, 64, 64)).shape
        torch.Size([2, 96])
    """

    def __init__(self, points: int = 24, octaves: int = 3, threshold: float = 1e-5) -> None:
        super().__init__()
        _check_options(points, octaves, threshold)
        self.points = points
        self.octaves = octaves
        self.threshold = threshold

    def forward(self, x: Tensor) -> Tensor:
        """Describe each image."""
        return surf(x, self.points, self.octaves, self.threshold)


def _check_options(points: int, octaves: int, threshold: float) -> None:
    check_counts(points=points, octaves=octaves)
    check_positive(threshold=threshold)


def _wavelets(integral: Tensor, blobs: Tensor) -> tuple[Tensor, Tensor]:
    """Return weighted Haar responses across and down around each blob, ``(B, points, samples)``."""
    height, width = integral.shape[1:]
    x, y, scale = blobs[..., None].unbind(2)
    across, down = constant(_SAMPLES, blobs.dtype, blobs.device).T
    # A pixel's centre lies half a pixel past the corner of the same number.
    column, row = (x + across * scale).ceil().long(), (y + down * scale).ceil().long()
    half = (_HALF_WAVELET * scale).round().long()
    inside = (column >= half) & (row >= half) & (column + half < width) & (row + half < height)
    middle, half = (row * width + column) * inside, half * inside

    def corner(i: int, j: int) -> Tensor:
        index = middle.add(half, alpha=i * width + j)
        return integral.flatten(1).gather(1, index.flatten(1)).view_as(index)

    diagonal, antidiagonal = corner(1, 1) - corner(-1, -1), corner(1, -1) - corner(-1, 1)
    weight = torch.exp((across**2 + down**2) / (-2 * _SIGMA**2))
    return (
        weight * (diagonal + antidiagonal - 2 * (corner(1, 0) - corner(-1, 0))),
        weight * (diagonal - antidiagonal - 2 * (corner(0, 1) - corner(0, -1))),
    )


def _orientations(integral: Tensor, blobs: Tensor) -> Tensor:
    """Return ``(B, points)``: the direction of the longest sum of responses within 60°."""
    across, down = _wavelets(integral, blobs)
    angles = torch.atan2(down.detach(), across.detach())
    sectors = (angles * (_SECTORS / (2 * math.pi))).round().long() % _SECTORS
    starts = torch.arange(_SECTORS, device=integral.device)
    windows = ((starts[:, None] - starts) % _SECTORS < _WINDOW).double()
    across, down = (
        histogram(sectors.flatten(0, 1), _SECTORS, part.flatten(0, 1)).view(*blobs.shape[:2], -1)
        @ windows
        for part in (across, down)
    )
    length, best = (across * across + down * down).max(2, keepdim=True)
    # Padding has no responses, and the arctangent of nothing has no gradient.
    across = torch.where(length > 0, across.gather(2, best), 1.0)
    return torch.atan2(down.gather(2, best), across).squeeze(2)
