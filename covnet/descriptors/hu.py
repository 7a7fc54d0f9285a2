"""Hu's seven moment invariants (Hu 1962)."""

import math

import torch
from torch import Tensor, nn

from covnet.descriptors.checks import check_images
from covnet.descriptors.chunks import split
from covnet.descriptors.constants import constant
from covnet.descriptors.precision import grey_planes
from covnet.descriptors.surrogate import with_surrogate

# Each invariant is a polynomial of this degree in the normalised moments. The signed log turns
# linear where those moments fall below about 1e-4.
_LOG_FLOORS = tuple(1e-4**degree for degree in (1, 2, 2, 2, 4, 3, 4))
# A difference that is below this share of its terms is float64's rounding.
_CANCELLED = 1e-8
# Flattened [power, i, k]: the coefficient of c^power t^k in (t + c)^i.
_BINOMIALS = tuple(
    math.comb(i, k) * (i - k == power) for power in range(4) for i in range(4) for k in range(4)
)


def hu_moments(x: Tensor, log: bool = False) -> Tensor:
    """Compute Hu's invariants, as ``cv2.HuMoments(cv2.moments(image))`` does.

    The gradient is the true one. A black image gives zeros, and a zero gradient.

    Args:
        x: Images ``(B, 1, H, W)`` in [0, 1].
        log: Return ``asinh(h / floor) / ln 10``: a signed base-10 logarithm that is smooth
            through zero. The floors are 1e-4, 1e-8, 1e-8, 1e-8, 1e-16, 1e-12 and 1e-16.

    Returns:
        ``(B, 7)``.

    Example:
        >>> square = torch.ones(1, 1, 100, 100)
        >>> hu_moments(square)[0, :2].round(decimals=3)
        tensor([0.1670, 0.0000])
    """
    check_images(x, "Hu moments")
    planes = grey_planes(x)
    invariants = _invariants(_normalise(_moments(planes)))
    if log:
        floors = constant(_LOG_FLOORS, invariants.dtype, invariants.device)
        invariants = _asinh(invariants / floors) / math.log(10)
    return invariants.to(planes.dtype)


def _asinh(x: Tensor) -> Tensor:
    """Onnxruntime's own takes no float64. Unlike `abs`, this sign keeps the gradient at 0."""
    sign = 1 - 2 * (x < 0).to(x.dtype)
    return sign * (sign * x + (x * x + 1).sqrt()).log()


class HuMoments(nn.Module):
    """Map ``(B, 1, H, W)`` to ``(B, 7)`` with :func:`hu_moments`, by default as signed logs.

    Example:
        >>> HuMoments()(torch.rand(2, 1, 32, 32)).shape
        torch.Size([2, 7])
    """

    def __init__(self, log: bool = True) -> None:
        super().__init__()
        self.log = log

    def forward(self, x: Tensor) -> Tensor:
        """Describe each image."""
        return hu_moments(x, self.log)


def _powers(values: Tensor) -> Tensor:
    """Stack the powers 0 to 3 on a new last axis."""
    squares = values * values
    return torch.stack([torch.ones_like(values), values, squares, squares * values], dim=-1)


def _moments(planes: Tensor) -> Tensor:
    """Return ``(B, 4, 4)`` sums of ``y^i x^j`` times the grey, about the image's middle."""
    down, across = (
        _powers(torch.arange(size, dtype=torch.float64, device=planes.device) - (size - 1) / 2)
        for size in planes.shape[1:]
    )
    weights = down.T.contiguous()

    # Sums in float32 would be quicker, but in a nearly symmetric image the terms of the
    # seventh invariant cancel, which magnifies their rounding.
    def down_columns(chunk: Tensor) -> Tensor:
        return weights.expand(chunk.shape[0], -1, -1).bmm(chunk.double())

    def in_one_buffer(planes: Tensor) -> Tensor:
        """The buffer stays in the processor's cache."""
        chunks = split(planes)
        buffer = torch.empty_like(chunks[0], dtype=torch.float64)
        return torch.cat([down_columns(buffer[: c.shape[0]].copy_(c)) for c in chunks])

    def pullback(chunk: Tensor, upstream: Tensor) -> Tensor:
        return (down @ upstream).to(chunk.dtype)

    return with_surrogate(in_one_buffer, down_columns, planes, pullback) @ across


def _normalise(moments: Tensor) -> Tensor:
    """Move ``(B, 4, 4)`` moments to the centroid and divide out the scale."""
    mass = moments[:, 0, 0]
    lit = mass.abs() > torch.finfo(torch.float64).eps
    mass = torch.where(lit, mass, 1.0)
    centre = torch.stack([moments[:, 1, 0], moments[:, 0, 1]]) / mass
    # The binomial theorem as a matrix for each axis: shift[i, k] = C(i, k) (-centre)^(i - k).
    binomials = constant(_BINOMIALS, moments.dtype, moments.device).view(4, 16)
    shift = (_powers(-centre) @ binomials).unflatten(2, (4, 4))
    down, across = torch.unbind(shift * _powers(mass.abs().rsqrt())[:, :, None])
    return down.bmm(moments).bmm(across.mT) * (lit / mass.abs())[:, None, None]


def _invariants(eta: Tensor) -> Tensor:
    """Combine ``(B, 4, 4)`` normalised moments, indexed ``[y power, x power]``."""
    (_, _, n20, n30), (_, n11, n21, _), (n02, n12, _, _), (n03, _, _, _) = (
        row.unbind(1) for row in eta.unbind(1)
    )
    # Real and imaginary parts of the complex moments c20, c30 and c21, then of c21² and c21³.
    a, b = n20 - n02, 2 * n11
    c, d = n30 - 3 * n12, 3 * n21 - n03
    e, f = n30 + n12, n21 + n03
    e2, f2 = e * e - f * f, 2 * e * f
    e3, f3 = e2 * e - f2 * f, e2 * f + f2 * e
    third, fourth, seventh = c * c + d * d, e * e + f * f, d * e3 - c * f3
    # In a mirror-symmetric image the two terms of the seventh cancel. If they are large, what
    # rounding leaves of them is far above the log's floor. Detached, the gradient stays true.
    noise = seventh.abs() < _CANCELLED * (third + fourth) * fourth
    seventh = seventh - (seventh * noise).detach()
    return torch.stack(
        [n20 + n02, a * a + b * b, third, fourth, c * e3 + d * f3, a * e2 + b * f2, seventh], dim=1
    )
