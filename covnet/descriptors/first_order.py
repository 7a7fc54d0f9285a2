"""Statistics of a region's grey levels, as the IBSI defines them (Zwanenburg et al. 2020)."""

import torch
from torch import Tensor, nn

from covnet.descriptors.checks import check_images, check_levels
from covnet.descriptors.constants import constant
from covnet.descriptors.regions import (
    binned,
    entropy,
    ratio,
    root,
    shares,
    votes,
    with_weights,
    within_masks,
)

# Each table maps the features' names to their meanings. The features in the first table are
# computed twice: from the grey levels, and from their bin numbers.
_COMMON = {
    "mean": "mean brightness",
    "var": "spread of the grey levels",
    "skew": "bright outliers rather than dark ones",
    "kurt": "pixels of extreme brightness or darkness",
    "median": "median brightness",
    "min": "brightness of the darkest pixel",
    "p10": "brightness of the darkest tenth",
    "p90": "brightness of the brightest tenth",
    "max": "brightness of the brightest pixel",
    "iqr": "spread of the middle half of the grey levels",
    "range": "range of the grey levels",
    "mad": "deviation from the mean brightness",
    "rmad": "deviation from the mean brightness, without outliers",
    "medad": "deviation from the median brightness",
    "cov": "spread of the grey levels, relative to their mean",
    "qcod": "spread of the middle half of the grey levels, relative to their brightness",
}
_OF_VALUES = {"energy": "size and brightness together", "rms": "root mean square brightness"}
_OF_HISTOGRAM = {
    "mode": "brightness of the most common grey level",
    "entropy": "variety of the grey levels",
    "uniformity": "uniformity of the grey levels",
    "max_grad": "steepness of the histogram's steepest rise",
    "max_grad_g": "brightness at the histogram's steepest rise",
    "min_grad": "gentleness of the histogram's steepest fall",
    "min_grad_g": "brightness at the histogram's steepest fall",
}
_PERCENTILES = (0.1, 0.25, 0.5, 0.75, 0.9)
# The range from 0 to 1 is cut into this many steps, and the pixels in a step count as their mean.
# That is quicker than sorting the pixels.
_STEPS = 4096
_FLAT = 1e-20  # A variance below this comes from rounding alone.


def first_order(x: Tensor, levels: int = 32, *, mask: Tensor | None = None) -> Tensor:
    """Compute the IBSI's 18 intensity statistics, and its 23 features of the intensity histogram.

    They are exact for images of up to 12 bits. In other images, a pixel counts as if it had moved
    by up to 1/4096. The statistics have their true gradient. The histogram's features have none.

    Args:
        x: Images ``(B, 1, H, W)`` in [0, 1].
        levels: The histogram's number of equal bins from 0 to 1. They are numbered from 1.
        mask: ``(B, 1, H, W)`` in [0, 1], which weights each pixel's vote.

    Returns:
        ``(B, 41)``, in the order of ``FirstOrder.names``. Without any vote, all are 0.

    Example:
        >>> image = torch.tensor([[[[0.25, 0.75], [0.0, 1.0]]]])
        >>> first_order(image, mask=image.new_tensor([[[[1, 1], [0, 0]]]]))[0, :2]
        tensor([0.5000, 0.0625])
    """
    check_levels(levels)
    check_images(x, "first_order")
    stacked = with_weights(x, mask)
    weights, sums = within_masks(_pooled, stacked).unbind(1)
    weights, values = weights.detach(), ratio(sums, weights.detach())
    # Rounding must not move a value that lies on the edge of a bin.
    bins = binned(values.detach() * levels + 1e-9, levels, smooth=False)
    features = intensity_features(values, weights, votes(weights, (bins, levels)))
    return (features * (weights.sum(1, keepdim=True) > 0)).to(stacked.dtype)


def intensity_features(values: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
    """Return the ``(B, 41)`` first-order features of a distribution. All arguments are float64.

    Args:
        values: ``(B, N)`` intensities. Those that have any weight are in rising order.
        weights: ``(B, N)``, how often each intensity occurs.
        counts: ``(B, levels)``, the same distribution in bins.
    """
    energy = (weights * values.square()).sum(1)
    numbers = torch.arange(1, counts.shape[1] + 1, device=counts.device).double().expand_as(counts)
    features = [
        *_statistics(values, weights),
        *(energy, root(ratio(energy, weights.sum(1)))),
        *_statistics(numbers, counts),
        *_of_histogram(numbers, counts),
    ]
    return torch.stack(features, 1)


class FirstOrder(nn.Module):
    """Map ``(B, 1, H, W)``, and any mask, to ``(B, 41)`` with :func:`first_order`.

    Example:
        >>> FirstOrder()(torch.rand(2, 1, 32, 32)).shape
        torch.Size([2, 41])
    """

    names = (
        *(f"stat_{name}" for name in _COMMON | _OF_VALUES),
        *(f"ih_{name}" for name in _COMMON | _OF_HISTOGRAM),
    )
    """The IBSI's tags."""
    canvas_names = tuple(n.replace("stat_", "canvas_").replace("ih_", "canvas_bin_") for n in names)
    """The names in a model, where the values come from windowed slices and not from HU."""
    meanings = (
        *(_COMMON | _OF_VALUES).values(),
        *(f"{meaning} (in bins)" for meaning in (_COMMON | _OF_HISTOGRAM).values()),
    )
    """What each value measures, in plain words."""

    def __init__(self, levels: int = 32) -> None:
        super().__init__()
        check_levels(levels)
        self.levels = levels

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """Describe each image."""
        return first_order(x, self.levels, mask=mask)


def _pooled(stacked: Tensor) -> Tensor:
    """Return the weight, and the weighted sum, of the pixels in each step."""
    planes, weights = stacked.double().unbind(1)
    steps = binned(planes.detach() * _STEPS, _STEPS, smooth=False), _STEPS
    return torch.stack([votes(weights, steps), votes(weights * planes, steps)], 1)


def _statistics(values: Tensor, weights: Tensor) -> list[Tensor]:
    """Describe ``(B, N)`` values with weights. Those that have any weight are in rising order."""
    below = weights.cumsum(1)
    total = below[:, -1:]
    # A percentile lies between the values at two neighbouring ranks, as in NumPy.
    ranks = constant(_PERCENTILES, values.dtype, values.device) * (total - 1).clamp_min(0)
    whole = ranks.floor()
    wanted = torch.cat([whole, whole + 1, torch.zeros_like(total), total], 1)
    if torch.compiler.is_exporting():  # ONNX has no binary search.
        passed = (below[:, None] <= wanted[..., None]).sum(2)
    else:
        passed = torch.searchsorted(below, wanted, right=True)
    last = (below < total).sum(1, keepdim=True)
    sizes = [len(_PERCENTILES), len(_PERCENTILES), 1, 1]
    before, after, low, high = values.gather(1, passed.minimum(last)).split(sizes, 1)
    p10, p25, median, p75, p90 = before.lerp(after, ranks - whole).split(1, 1)
    probabilities = shares(weights)

    def mean_of(terms: Tensor, probabilities: Tensor = probabilities) -> Tensor:
        return (probabilities * terms).sum(1, keepdim=True)

    mean = mean_of(values)
    variance = mean_of((values - mean).square())
    spread = root(variance * (variance > _FLAT))
    standard = ratio(values - mean, spread)
    robust = shares(weights * ((values >= p10) & (values <= p90)))
    features = [
        *(mean, variance, mean_of(standard**3), mean_of(standard**4) - 3 * (spread > 0)),
        *(median, low, p10, p90, high, p75 - p25, high - low, mean_of((values - mean).abs())),
        mean_of((values - mean_of(values, robust)).abs(), robust),
        *(mean_of((values - median).abs()), ratio(spread, mean), ratio(p75 - p25, p75 + p25)),
    ]
    return [feature[:, 0] for feature in features]


def _of_histogram(numbers: Tensor, counts: Tensor) -> list[Tensor]:
    """Describe ``(B, levels)`` counts. The histogram ends at the highest level that has any."""
    highest = (numbers * (counts > 0)).amax(1, keepdim=True).clamp_min(1)
    before, after = (numbers - 1).clamp_min(1), (numbers + 1).minimum(highest)
    rise = counts.gather(1, after.long() - 1) - counts.gather(1, before.long() - 1)
    slopes, beyond = ratio(rise, after - before), numbers > highest
    rising, falling = (slopes.masked_fill(beyond, end) for end in (-torch.inf, torch.inf))
    probabilities = shares(counts)
    return [
        *(counts.argmax(1).double() + 1, entropy(probabilities), probabilities.square().sum(1)),
        *(
            rising.amax(1),
            rising.argmax(1).double() + 1,
            falling.amin(1),
            falling.argmin(1).double() + 1,
        ),
    ]
