"""DAISY (Tola, Lepetit and Fua 2010)."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from covnet.descriptors.checks import as_pair, check_counts, check_images
from covnet.descriptors.chunks import in_chunks
from covnet.descriptors.constants import constant, made_once
from covnet.descriptors.histogram import histogram
from covnet.descriptors.precision import grey_planes

_NORMALIZATIONS = ("l1", "l2", "daisy", "off")
# scikit-image adds this before normalising, and cuts its Gaussians at this many deviations.
_EPSILON = 1e-10
_TRUNCATE = 4.0

# A Gaussian's centre along one axis, and its standard deviation.
_Gaussian = tuple[int, float]


def daisy(
    x: Tensor,
    step: int = 4,
    radius: int = 15,
    rings: int = 3,
    histograms: int = 8,
    orientations: int = 8,
    normalization: str = "l1",
    grid: int | Sequence[int] | None = None,
) -> Tensor:
    """Compute DAISY on a grid of points, as ``skimage.feature.daisy(...).ravel()`` does.

    Only the blurs that the points read are computed. The gradient is the true one.

    Args:
        x: Images ``(B, 1, H, W)`` in [0, 1].
        step: Pixels between points, starting ``radius`` from the top left corner.
        radius: Of the outermost ring, in pixels.
        rings: Rings around each point.
        histograms: Histograms on each ring.
        orientations: Bins of each histogram.
        normalization: ``"l1"`` or ``"l2"`` per point, ``"daisy"`` (L2 per histogram) or ``"off"``.
        grid: In place of ``step``, cut the image into this many rows and columns of tiles, and
            put a point at the middle of each, or as near to it as its rings allow.

    Returns:
        ``(B, points * (rings * histograms + 1) * orientations)``, points in reading order.

    Example:
        >>> daisy(torch.rand(2, 1, 64, 64), grid=(1, 2)).shape
        torch.Size([2, 400])
    """
    tiles = _read_options(step, radius, rings, histograms, orientations, normalization, grid)
    check_images(x, "DAISY", (2 * radius + 1, 2 * radius + 1))
    planes = grey_planes(x)
    height, width = planes.shape[1:]
    ys, xs = _centres(height, radius, step, tiles[0]), _centres(width, radius, step, tiles[1])
    petals = _petals(radius, rings, histograms)

    # The blur is separable, and many histograms lie on one row, so each row is blurred once.
    wanted = [(y + down, sigma) for down, _, sigma in petals for y in ys]
    distinct = {gaussian: row for row, gaussian in enumerate(dict.fromkeys(wanted))}
    rows = constant([distinct[gaussian] for gaussian in wanted], torch.int64, x.device)
    columns = tuple((column + across, sigma) for _, across, sigma in petals for column in xs)
    blur_down = made_once(_blur_matrix, tuple(distinct), height, device=x.device)
    blur_across = made_once(_blur_matrix, columns, width, device=x.device)
    blur_across = blur_across.view(len(petals), len(xs), width)
    tall, wide = _span(ys, radius), _span(xs, radius)
    blur_down, blur_across = blur_down[:, tall].contiguous(), blur_across[..., wide].contiguous()

    def describe(chunk: Tensor) -> Tensor:
        blurred = blur_down @ _orientation_maps(chunk, orientations).double()
        lines = blurred.movedim(2, 0).index_select(0, rows).view(len(petals), -1, blurred.shape[3])
        values = (lines @ blur_across.mT).view(len(petals), len(ys), -1, orientations, len(xs))
        return values.permute(2, 1, 4, 0, 3).to(planes.dtype)

    return _normalise(in_chunks(describe, planes[:, tall, wide], maps=2), normalization).flatten(1)


class DAISY(nn.Module):
    """Map ``(B, 1, H, W)`` to ``(B, D)`` with :func:`daisy`, by default at every 32nd pixel.

    Example:
        >>> DAISY()(torch.rand(1, 1, 224, 224)).shape  # 7 x 7 points of 200 values
        torch.Size([1, 9800])
    """

    def __init__(
        self,
        step: int = 32,
        radius: int = 15,
        rings: int = 3,
        histograms: int = 8,
        orientations: int = 8,
        normalization: str = "l1",
        grid: int | Sequence[int] | None = None,
    ) -> None:
        super().__init__()
        _read_options(step, radius, rings, histograms, orientations, normalization, grid)
        self.step = step
        self.radius = radius
        self.rings = rings
        self.histograms = histograms
        self.orientations = orientations
        self.normalization = normalization
        self.grid = grid

    def forward(self, x: Tensor) -> Tensor:
        """Describe each image."""
        layout = self.step, self.radius, self.rings, self.histograms, self.orientations
        return daisy(x, *layout, self.normalization, self.grid)


def _read_options(
    step: int,
    radius: int,
    rings: int,
    histograms: int,
    orientations: int,
    normalization: str,
    grid: int | Sequence[int] | None,
) -> tuple[int | None, int | None]:
    """Check the options and return the tiles down and across, if any."""
    check_counts(
        step=step, radius=radius, rings=rings, histograms=histograms, orientations=orientations
    )
    if normalization not in _NORMALIZATIONS:
        raise ValueError(f"normalization must be one of {_NORMALIZATIONS}, got {normalization!r}")
    return (None, None) if grid is None else as_pair(grid, "grid")


def _centres(size: int, radius: int, step: int, tiles: int | None) -> list[int]:
    """Place the points along one axis."""
    if tiles is None:
        return list(range(radius, size - radius, step))
    middles = [(2 * tile + 1) * size // (2 * tiles) for tile in range(tiles)]
    return [min(max(middle, radius), size - radius - 1) for middle in middles]


def _span(centres: list[int], radius: int) -> slice:
    """Return the pixels along one axis that the points' outermost blurs and their slopes read."""
    reach = radius + math.ceil(_TRUNCATE * radius / 2)
    return slice(max(centres[0] - reach, 0), centres[-1] + reach + 2)


def _petals(radius: int, rings: int, histograms: int) -> list[tuple[int, int, float]]:
    """List each histogram's offset down and across from its point, and its blur."""
    petals = [(0, 0, radius / (2 * rings))]
    for ring in range(1, rings + 1):
        reach = radius * ring / rings
        for petal in range(histograms):
            angle = 2 * math.pi * petal / histograms
            down, across = round(reach * math.sin(angle)), round(reach * math.cos(angle))
            petals.append((down, across, reach / 2))
    return petals


def _blur_matrix(gaussians: Sequence[_Gaussian], size: int, device: torch.device) -> Tensor:
    """Return ``(len(gaussians), size)`` float64 weights, mirrored at the image's edge."""
    centres, sigmas = constant(gaussians, torch.float64, device).T[..., None]
    widest = int(_TRUNCATE * max(sigma for _, sigma in gaussians) + 0.5)
    taps = torch.arange(-widest, widest + 1, device=device)
    weights = torch.exp(-0.5 * (taps / sigmas) ** 2).mul(taps.abs() <= _TRUNCATE * sigmas + 0.5)
    unfolded = (centres.long() + taps) % (2 * size)
    pixels = torch.minimum(unfolded, 2 * size - 1 - unfolded)
    return histogram(pixels, size, weights) / weights.sum(1, keepdim=True)


def _orientation_maps(planes: Tensor, orientations: int) -> Tensor:
    """Return ``(B, orientations, H, W)``: each slope's size, spread by a von Mises kernel."""
    across = pad(planes.diff(dim=2), (0, 1))[:, None]
    down = pad(planes.diff(dim=1), (0, 0, 0, 1))[:, None]
    energy = torch.addcmul(across * across, down, down)
    # Dividing the energy by this length gives a flat pixel no weight and no gradient.
    length = energy.clamp_min(1e-30).sqrt()
    angles = [2 * math.pi * o / orientations - math.pi for o in range(orientations)]
    # The concentration is in base 2, because exp2 is faster than exp.
    kappa = orientations / math.pi / math.log(2)
    directions = [(kappa * math.cos(a), kappa * math.sin(a)) for a in angles]
    axes = constant(directions, planes.dtype, planes.device)
    cosines, sines = axes[:, 0, None, None], axes[:, 1, None, None]
    closeness = (across / length * cosines).addcmul_(down / length, sines)
    return closeness.exp2_() * (energy / length)


def _normalise(values: Tensor, normalization: str) -> Tensor:
    """Normalise ``(..., histograms, orientations)``."""
    if normalization == "off":
        return values
    values = values + _EPSILON
    if normalization == "l1":
        return values / values.sum((-2, -1), keepdim=True)
    over = (-2, -1) if normalization == "l2" else (-1,)
    return values / values.square().sum(over, keepdim=True).sqrt()
