"""The values at which a scan shows air and soft tissue, whatever its unit."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Values = NDArray[np.float32]

_SAMPLE = 50_000
_MIN_SAMPLE = 200
_BINS = 256
_SMOOTHING = np.exp(-0.5 * (np.arange(-6, 7) / 2) ** 2)
_RUN = (4, 9, 15)


class Peaks(NamedTuple):
    """The two ends of a chest's histogram.

    Attributes:
        dark: The lowest peak: air, or lung where the scan shows no air.
        tissue: The highest peak: muscle, blood and organs.
        floor: The value to which the noise of the dark peak was clipped, if it was.
    """

    dark: float
    tissue: float
    floor: float | None


def sample_of(values: Values) -> Values:
    """Some evenly spread values."""
    return values.reshape(-1)[:: _stride(values)].copy()


def find_peaks(values: Values) -> Peaks | None:
    """Find the peaks, if the histogram has two groups with little between them."""
    sample = _without_padding(values)
    if len(sample) < _MIN_SAMPLE:
        return None
    low, high = np.quantile(sample, [0.005, 0.995]).tolist()
    if low == high:
        return None
    counts, edges = np.histogram(sample.astype(float), _BINS, (low, high))
    centres = (edges[:-1] + edges[1:]) / 2
    density = np.convolve(counts, _SMOOTHING, "same")
    # Otsu's threshold: the split with the most variance between its two sides.
    below, moment = counts.cumsum()[:-1], (counts * np.arange(_BINS)).cumsum()
    between = (moment[-1] * below / counts.sum() - moment[:-1]) ** 2
    split = 1 + int(np.argmax(between / (below * (counts.sum() - below)).clip(min=1)))
    first, last = _summits(density[:split])[0], split + _summits(density[split:])[-1]
    valley = density[(2 * first + last) // 3 : (first + 2 * last) // 3 + 1]
    if np.median(valley) > 0.4 * min(density[first], density[last]):
        return None
    reach = 0.04 * (centres[last] - centres[first])
    dark, tissue = (_settle(sample, centres[index], reach) for index in (first, last))
    clipped = dark - low <= reach and np.mean(sample == low) > 2 * np.mean(sample < low) + 0.002
    return Peaks(dark, tissue, low if clipped else None)


def _stride(values: Values) -> int:
    # An odd stride does not keep to a few columns of a slice whose width is a power of two.
    return math.ceil(values.size / _SAMPLE) | 1


def _without_padding(values: Values) -> Values:
    """A sample less padding and saturated regions, which unlike air and tissue have no noise."""
    line = values.reshape(-1)
    places = np.arange(0, line.size, _stride(values))
    sample = line[places]
    flat = np.zeros(len(sample), bool)
    for way in (-1, 1):
        flat |= np.all([line.take(places + way * n, mode="clip") == sample for n in _RUN], axis=0)
    # The rim of the padding has its value too, with nothing near it.
    above = sample[sample > sample.min()]
    if len(above):
        next_lowest, highest = np.quantile(above, [0.005, 0.995])
        if next_lowest - sample.min() > 0.05 * (highest - next_lowest):
            flat |= sample == sample.min()
    return np.asarray(sample[~flat])


def _summits(density: NDArray[np.float64]) -> list[int]:
    """The local maxima that reach a quarter of the highest."""
    padded = np.pad(density, 1)
    tops = (density >= padded[:-2]) & (density >= padded[2:]) & (density >= density.max() / 4)
    return [int(index) for index in np.flatnonzero(tops)]


def _settle(sample: Values, peak: float, reach: float) -> float:
    """Move a peak to the median around it, which clipping the lower half does not change."""
    near = sample[np.abs(sample - peak) <= 3 * reach]
    for _ in range(3):
        if len(around := near[np.abs(near - peak) <= reach]):
            peak = float(np.median(around))
    return peak
