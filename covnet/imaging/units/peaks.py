"""The values at which a scan shows air and soft tissue, whatever its unit."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from covnet.imaging.window import AIR

Values = NDArray[np.float32]

# Hounsfield units.
TRUE_AIR = -1000
LUNG = -500
MUSCLE = 40
SOFT_TISSUE = 200
LUNG_TO_FAT = 650
AIR_ERROR = 12  # how far from -1000 a calibrated scanner's air is measured
_AIR_TO_TISSUE = (985, 1130)

_SAMPLE = 50_000
_MIN_SAMPLE = 200
_BINS = 256
_SMOOTHING = np.exp(-0.5 * (np.arange(-6, 7) / 2) ** 2)
_RUN = (4, 9, 15)  # the pixels along a row that are alike in an even region
_JITTER = 3e-4  # what resampling leaves in an even region, as a share of the range


class Peaks(NamedTuple):
    """The two ends of a chest's histogram.

    Attributes:
        dark: The lowest peak: air, or lung where the scan shows no air.
        tissue: The highest peak: muscle, blood and organs.
        floor: The value to which the noise of the dark peak was clipped, if it was.
        dark_share: The share of the values without padding that lie at the dark peak.
    """

    dark: float
    tissue: float
    floor: float | None
    dark_share: float


def sample_of(values: Values) -> Values:
    """Some evenly spread values."""
    return values.reshape(-1)[:: _stride(values)].copy()


def neighbours(values: Values) -> tuple[Values, Values]:
    """Some evenly spread values, and the value beside each."""
    line = values.reshape(-1)
    return sample_of(line[:-1]), sample_of(line[1:])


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
    first = _summits(density[:split])[0]
    commonest = split + int(density[split:].argmax())
    # Muscle may be rarer than fat, but lies just above it. Contrast agent and bone lie further up.
    summits = (split + index for index in _summits(density[split:]))
    last = max(index for index in summits if index - commonest <= (commonest - first) / 5)
    valley = density[(2 * first + last) // 3 : (first + 2 * last) // 3 + 1]
    if np.median(valley) > 0.4 * min(density[first], density[last]):
        return None
    reach = 0.04 * (centres[last] - centres[first])
    dark, tissue = (_settle(sample, centres[index], reach) for index in (first, last))
    clipped = dark - low <= reach and np.mean(sample == low) > 2 * np.mean(sample < low) + 0.002
    share = float(np.mean(np.abs(sample - dark) <= reach))
    return Peaks(dark, tissue, low if clipped else None, share)


def _stride(values: Values) -> int:
    # An odd stride does not keep to a few columns of a slice whose width is a power of two.
    return math.ceil(values.size / _SAMPLE) | 1


def _without_padding(values: Values) -> Values:
    """Return a sample without padding and saturated regions, which are those without noise."""
    line = values.reshape(-1)
    places = np.arange(0, line.size, _stride(values))
    sample = line[places]
    low = sample.min()
    span = np.quantile(sample, 0.995) - low
    flat = sample == sample.max()
    for way in (-1, 1):
        run = np.stack([line.take(places + way * step, mode="clip") for step in _RUN])
        flat |= np.abs(run - sample).max(0) <= _JITTER * span
    sample = sample[~flat]
    # The lowest value belongs to the padding's edge or to clipped noise. It is kept only if many
    # values lie just above it, which is the sign of noise.
    lowest = sample <= low + _JITTER * span
    near, further = np.histogram(sample[~lowest], low + span * np.array([0, 0.025, 0.05]))[0]
    if near < max(0.4 * lowest.sum(), 0.7 * further):
        return np.asarray(sample[~lowest])
    return np.asarray(sample)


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


def shows_air(peaks: Peaks) -> bool:
    """Whether the peaks lie as many HU apart as air and soft tissue do."""
    return _AIR_TO_TISSUE[0] <= peaks.tissue - peaks.dark <= _AIR_TO_TISSUE[1]


def shows_lung(peaks: Peaks) -> bool:
    """Whether they lie as many HU apart as lung or air does from fat or soft tissue."""
    return LUNG_TO_FAT <= peaks.tissue - peaks.dark <= _AIR_TO_TISSUE[1]


def has_dark_corners(values: Values, peaks: Peaks) -> bool:
    """Whether the corners are dark. Inverted values have the same two peaks, but bright air."""
    corners = values[np.ix_(*[[0, -1]] * values.ndim)]
    return bool(np.mean(corners < (peaks.dark + peaks.tissue) / 2) >= 0.5)


def floor_hu(below_air: float) -> int:
    """The HU at which noise was clipped: scanners clip at -1024, and scripts at -1000."""
    return AIR if below_air > AIR_ERROR else TRUE_AIR
