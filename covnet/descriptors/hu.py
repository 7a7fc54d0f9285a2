"""Hu's seven moment invariants (Hu 1962)."""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import threshold

from covnet.descriptors.checks import check_images
from covnet.descriptors.chunks import joined, split
from covnet.descriptors.constants import constant, made_once
from covnet.descriptors.polynomials import Expanded, Polynomial
from covnet.descriptors.precision import grey_planes
from covnet.descriptors.surrogate import with_surrogate

# Each invariant is a polynomial of this degree in the normalised moments. The signed log turns
# linear where those moments fall below about 1e-4.
_LOG_FLOORS = tuple(1e-4**degree for degree in (1, 2, 2, 2, 4, 3, 4))
# A difference that is below this share of its terms is float64's rounding.
_CANCELLED = 1e-8
# The power of the image's mass that makes each invariant independent of scale, given moments that
# have been divided by the mass once.
_SCALE_POWERS = (-1, -2, -3, -3, -6, -4, -6)
_BLACK = torch.finfo(torch.float64).eps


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
    moments = _moments(planes).flatten(1)
    # An infinite mass turns all of a black image's values and gradients into zeros.
    mass = threshold(moments[:, :1].abs(), _BLACK, math.inf)
    invariants, rounding = _INVARIANTS(_COMPLEX_MOMENTS(moments / mass)).chunk(2, dim=1)
    # In a mirror-symmetric image the two terms of the seventh cancel. If they are large, what
    # rounding leaves of them is far above the log's floor. Detached, the gradient stays true.
    invariants = invariants - invariants.detach() * (invariants.abs() < rounding)
    invariants = invariants * mass ** constant(_SCALE_POWERS, mass.dtype, mass.device)
    if log:
        floors = constant(_LOG_FLOORS, invariants.dtype, invariants.device)
        invariants = _asinh(invariants / floors) / math.log(10)
    return invariants.to(planes.dtype)


def _asinh(x: Tensor) -> Tensor:
    if not torch.compiler.is_exporting():
        return x.asinh()
    # The Asinh of onnxruntime takes no float64.
    return x.sign() * (x.abs() + (x * x + 1).sqrt()).log()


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


def _powers(size: int, device: torch.device) -> Tensor:
    """Return ``(size, 4)``: the powers 0 to 3 of each pixel's distance from the middle."""
    distances = torch.arange(size, dtype=torch.float64, device=device) - (size - 1) / 2
    squares = distances * distances
    return torch.stack([torch.ones_like(distances), distances, squares, squares * distances]).T


def _moments(planes: Tensor) -> Tensor:
    """Return ``(B, 4, 4)`` sums of ``y^i x^j`` times the grey level, about the image's middle."""
    down, across = (made_once(_powers, size, device=planes.device) for size in planes.shape[1:])

    # Sums in float32 would be quicker, but in a nearly symmetric image the terms of the
    # seventh invariant cancel, which magnifies their rounding.
    def down_columns(chunk: Tensor) -> Tensor:
        return down.T.expand(chunk.shape[0], -1, -1).bmm(chunk.double())

    def in_one_buffer(planes: Tensor) -> Tensor:
        """The buffer stays in the processor's cache."""
        chunks = split(planes)
        buffer = torch.empty_like(chunks[0], dtype=torch.float64)
        return joined([down_columns(buffer[: c.shape[0]].copy_(c)) for c in chunks])

    def pullback(chunk: Tensor, upstream: Tensor) -> Tensor:
        return (down @ upstream).to(chunk.dtype)

    return with_surrogate(in_one_buffer, down_columns, planes, pullback) @ across


def _complex_moments(moments: list[Polynomial]) -> list[Polynomial]:
    """Return the complex moment c11, and the real and imaginary parts of c20, c30 and c21.

    They are taken about the centroid. The 16 moments have been divided by the absolute value of the
    mass, so ``m00`` is the sign of the mass.
    """
    m00, m10, m20, m30, m01, m11, m21, _, m02, m12, _, _, m03, *_ = moments
    n20, n11, n02 = m20 - m00 * m10 * m10, m11 - m00 * m10 * m01, m02 - m00 * m01 * m01
    n30 = m30 - 3 * m00 * m10 * m20 + 2 * m10 * m10 * m10
    n03 = m03 - 3 * m00 * m01 * m02 + 2 * m01 * m01 * m01
    n21 = m21 - m00 * (2 * m10 * m11 + m01 * m20) + 2 * m10 * m10 * m01
    n12 = m12 - m00 * (2 * m01 * m11 + m10 * m02) + 2 * m01 * m01 * m10
    return [n20 + n02, n20 - n02, 2 * n11, n30 - 3 * n12, 3 * n21 - n03, n30 + n12, n21 + n03]


def _invariants(complex_moments: list[Polynomial]) -> list[Polynomial]:
    """Return the seven invariants, and then the size below which each is only rounding."""
    first, a, b, c, d, e, f = complex_moments
    # The real and imaginary parts of c21² and c21³.
    e2, f2 = e * e - f * f, 2 * e * f
    e3, f3 = e2 * e - f2 * f, e2 * f + f2 * e
    second, third, fourth = a * a + b * b, c * c + d * d, e * e + f * f
    fifth, sixth, seventh = c * e3 + d * f3, a * e2 + b * f2, d * e3 - c * f3
    rounding = [Polynomial()] * 6 + [_CANCELLED * (third + fourth) * fourth]
    return [first, second, third, fourth, fifth, sixth, seventh, *rounding]


_COMPLEX_MOMENTS, _INVARIANTS = Expanded(_complex_moments, 16), Expanded(_invariants, 7)
