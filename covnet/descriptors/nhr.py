"""The noise-to-harmonics ratio of each row of an image."""

import torch
from torch import Tensor, nn

from covnet.descriptors.checks import check_counts, check_images
from covnet.descriptors.chunks import in_chunks
from covnet.descriptors.precision import grey_planes

# A lower peak is raised to this value, which bounds the ratio at 99.
_LOWEST_PEAK = 0.01
# A row of less variance counts as constant, since its spread is under one 16-bit grey level.
_MIN_VARIANCE = 1e-10


def nhr(x: Tensor, size: int = 128) -> Tensor:
    """Measure how far each row is from repeating itself.

    The image is resampled bilinearly to ``size`` squared. For each row, less its mean, ``r`` is
    the highest normalised autocorrelation after the first fall from lag 0 has ended. The value is
    ``(1 - r) / r``, at most 99, and 0 for a constant row. The gradient is the true one, which
    passes through the peak's height and not its lag.

    Args:
        x: Images ``(B, 1, H, W)`` in [0, 1].
        size: Rows and columns after resampling, at least 3.

    Returns:
        ``(B, size)``.

    Example:
        >>> stripes = torch.tensor([0.0, 1.0]).repeat(1, 1, 10, 5)
        >>> nhr(stripes, size=10)[0, :3]  # at lag 2, eight of ten pixels overlap
        tensor([0.2500, 0.2500, 0.2500])
    """
    _check_options(size)
    check_images(x, "NHr")
    planes = grey_planes(x)
    down, across = (_taps(length, size, x.device) for length in planes.shape[1:])

    def describe(chunk: Tensor) -> Tensor:
        rows = _resample(_resample(chunk, *down), *across)
        return _ratios(rows - rows.mean(2, keepdim=True))

    return in_chunks(describe, planes).to(planes.dtype)


class NHr(nn.Module):
    """Map ``(B, 1, H, W)`` to ``(B, size)`` with :func:`nhr`.

    Example:
        >>> NHr()(torch.rand(2, 1, 224, 224)).shape
        torch.Size([2, 128])
    """

    def __init__(self, size: int = 128) -> None:
        super().__init__()
        _check_options(size)
        self.size = size

    def forward(self, x: Tensor) -> Tensor:
        """Describe each image."""
        return nhr(x, self.size)


def _check_options(size: int) -> None:
    check_counts(size=size)
    if size < 3:
        raise ValueError(f"size must be at least 3, got {size}")


def _taps(length: int, size: int, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """Return, for each new pixel, the old ones on either side and the weight of the second."""
    position = (torch.arange(size, dtype=torch.float64, device=device) + 0.5) * (length / size)
    position = (position - 0.5).clamp(0, length - 1)
    return position.floor().long(), position.ceil().long(), position.frac()


def _resample(planes: Tensor, before: Tensor, after: Tensor, weight: Tensor) -> Tensor:
    """Resample down the rows in float64, and return the transpose."""
    first, second = (planes.index_select(1, pixels).double() for pixels in (before, after))
    return first.lerp(second, weight[:, None]).mT.contiguous()


def _ratios(rows: Tensor) -> Tensor:
    """Return the ratio of each zero-mean row."""
    size = rows.shape[-1]
    spectrum = torch.fft.rfft(rows, 2 * size)
    lags: Tensor = torch.fft.irfft(spectrum * spectrum.conj(), 2 * size)[..., :size]
    energy = lags[..., 0]
    # The autocorrelation first falls from lag 0. Its highest value after that fall is at a lag
    # where it has just risen, so only those lags are compared.
    rising = lags.detach().diff().sign_().clamp_min_(0)
    peak = (lags[..., 1:] * rising).amax(-1) / energy.clamp_min(size * _MIN_VARIANCE)
    ratio = peak.clamp_min(_LOWEST_PEAK).reciprocal() - 1
    return ratio * (energy > size * _MIN_VARIANCE)
