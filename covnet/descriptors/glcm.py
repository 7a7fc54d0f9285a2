"""Features of the grey level co-occurrence matrix, as the IBSI defines them (Zwanenburg 2020)."""

from functools import partial

import torch
from torch import Tensor, nn

from covnet.descriptors.checks import check_counts, check_images, check_levels
from covnet.descriptors.histogram import histogram
from covnet.descriptors.regions import (
    binned,
    entropy,
    pair_votes,
    ratio,
    root,
    shares,
    with_weights,
    within_masks,
)
from covnet.descriptors.surrogate import with_surrogate

_MEANINGS = {
    "joint_max": "dominance of one pair of neighbouring grey levels",
    "joint_avg": "mean brightness",
    "joint_var": "spread of the grey levels",
    "joint_entr": "variety of neighbouring grey levels",
    "diff_avg": "difference between neighbouring pixels",
    "diff_var": "spread of the differences between neighbouring pixels",
    "diff_entr": "variety of the differences between neighbouring pixels",
    "sum_avg": "mean brightness of neighbouring pixels",
    "sum_var": "spread of the local brightness",
    "sum_entr": "variety of the local brightness",
    "energy": "uniformity of the texture",
    "contrast": "contrast between neighbouring pixels",
    "dissimilarity": "dissimilarity of neighbouring pixels",
    "inv_diff": "smoothness",
    "inv_diff_norm": "smoothness, relative to the highest grey level",
    "inv_diff_mom": "homogeneity",
    "inv_diff_mom_norm": "homogeneity, relative to the highest grey level",
    "inv_var": "small steps between neighbouring pixels",
    "corr": "correlation between neighbouring pixels",
    "auto_corr": "bright pixels next to bright ones",
    "clust_tend": "clustering of similar grey levels",
    "clust_shade": "bright clusters rather than dark ones",
    "clust_prom": "clusters of unusual brightness",
    "info_corr1": "independence of neighbouring pixels",
    "info_corr2": "dependence between neighbouring pixels",
}
DIRECTIONS = ((0, 1), (1, 1), (1, 0), (1, -1))
"""The steps down and across from a pixel to its neighbours in the plane, each pair once."""


def glcm(
    x: Tensor,
    levels: int = 32,
    distance: int = 1,
    *,
    mask: Tensor | None = None,
    merge: bool = False,
    smooth: bool = False,
) -> Tensor:
    """Compute the IBSI's 25 features of symmetric co-occurrence matrices in four directions.

    The gradient is that of the smooth form, where a pixel shares its vote between two levels.

    Args:
        x: Images ``(B, 1, H, W)`` in [0, 1].
        levels: The number of equal bins from 0 to 1. They are numbered from 1.
        distance: From a pixel to its neighbour, in rows and columns.
        mask: ``(B, 1, H, W)`` in [0, 1]. A pair's vote is the product of its two weights.
        merge: Add the four matrices, in place of averaging their features.
        smooth: Return the smooth form's values too.

    Returns:
        ``(B, 25)``, in the order of ``GLCM.names``. Without any pair, all are 0.

    Example:
        >>> stripes = torch.tensor([0.0, 1.0]).repeat(1, 1, 8, 4)
        >>> glcm(stripes, levels=2)[0, GLCM.names.index("cm_contrast")]
        tensor(0.7500)
    """
    check_levels(levels)
    check_counts(distance=distance)
    check_images(x, "GLCM", (distance + 1, distance + 1))
    hard, soft = (
        partial(_matrices, levels=levels, distance=distance, smooth=s) for s in (False, True)
    )
    stacked = with_weights(x, mask)
    exact = partial(within_masks, hard)
    matrices = soft(stacked) if smooth else with_surrogate(exact, soft, stacked)
    matrices = matrices.sum(1, keepdim=True) if merge else matrices
    has_pairs = shares((matrices.sum((2, 3)) > 0).double())
    numbers = torch.arange(1, levels + 1, device=x.device).double()
    highest = (numbers * (matrices.sum((1, 2)) > 0)).amax(1, keepdim=True).clamp_min(1)
    joint = shares(matrices.flatten(0, 1).flatten(1))
    features = matrix_features(joint, levels, highest.expand_as(has_pairs).reshape(-1, 1))
    return (features.view(*has_pairs.shape, -1) * has_pairs[..., None]).sum(1).to(stacked.dtype)


class GLCM(nn.Module):
    """Map ``(B, 1, H, W)``, and any mask, to ``(B, 25)`` with :func:`glcm`.

    Example:
        >>> GLCM()(torch.rand(2, 1, 32, 32)).shape
        torch.Size([2, 25])
    """

    names = tuple(f"cm_{name}" for name in _MEANINGS)
    """The IBSI's tags."""
    canvas_names = tuple(f"canvas_{name}" for name in _MEANINGS)
    """The names in a model, where the values come from windowed slices and not from HU."""
    meanings = tuple(_MEANINGS.values())
    """What each value measures, in plain words."""

    def __init__(self, levels: int = 32, distance: int = 1, merge: bool = False) -> None:
        super().__init__()
        check_levels(levels)
        check_counts(distance=distance)
        self.levels, self.distance, self.merge = levels, distance, merge

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """Describe each image."""
        return glcm(x, self.levels, self.distance, mask=mask, merge=self.merge)


def _matrices(stacked: Tensor, levels: int, distance: int, smooth: bool) -> Tensor:
    planes, weights = stacked.unbind(1)
    bins = binned(planes * levels, levels, smooth=smooth)
    offsets = [(down * distance, across * distance) for down, across in DIRECTIONS]
    return pair_votes(bins, levels, weights, offsets)


def matrix_features(joint: Tensor, levels: int, highest: Tensor) -> Tensor:
    """Return the ``(N, 25)`` features of symmetric co-occurrence matrices.

    Args:
        joint: ``(N, levels²)`` float64 probabilities.
        levels: The side of a matrix.
        highest: ``(N, 1)``, the highest grey level of the region, counted from 1.
    """
    k = torch.arange(levels, device=joint.device)
    marginal = joint.unflatten(1, (levels, levels)).sum(2)
    by_difference, by_sum = (
        histogram(index.flatten().expand_as(joint), count, joint)
        for index, count in (((k[:, None] - k).abs(), levels), (k[:, None] + k, 2 * levels - 1))
    )
    gap = k.double()
    level, total = gap + 1, torch.arange(2, 2 * levels + 1, device=joint.device).double()

    def moment(shares: Tensor, values: Tensor, power: int) -> Tensor:
        return (shares * (values - (shares * values).sum(1, keepdim=True)) ** power).sum(1)

    def by_gap(values: Tensor) -> Tensor:
        return (by_difference * values).sum(1)

    mean, variance = (marginal * level).sum(1), moment(marginal, level, 2)
    tendency, contrast = moment(by_sum, total, 2), by_gap(gap**2)
    covariance = (tendency - contrast) / 4
    # For a symmetric matrix, the IBSI's HXY1 and HXY2 both equal twice the marginal's entropy.
    joint_entropy, marginal_entropy = entropy(joint), entropy(marginal)
    information = 2 * marginal_entropy - joint_entropy
    return torch.stack(
        [
            *(joint.amax(1), mean, variance, joint_entropy),
            *(by_gap(gap), moment(by_difference, gap, 2), entropy(by_difference)),
            *(2 * mean, tendency, entropy(by_sum), joint.square().sum(1), contrast, by_gap(gap)),
            *(by_gap(1 / (1 + gap)), by_gap(1 / (1 + gap / highest))),
            *(by_gap(1 / (1 + gap**2)), by_gap(1 / (1 + (gap / highest) ** 2))),
            by_gap(ratio(torch.ones_like(gap), gap**2)),
            *(ratio(covariance, variance, otherwise=1), covariance + mean**2),
            *(tendency, moment(by_sum, total, 3), moment(by_sum, total, 4)),
            *(ratio(-information, marginal_entropy), root(1 - (-2 * information).exp())),
        ],
        1,
    )
