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

NAMES = (
    *("joint_max", "joint_avg", "joint_var", "joint_entr", "diff_avg", "diff_var", "diff_entr"),
    *("sum_avg", "sum_var", "sum_entr", "energy", "contrast", "dissimilarity", "inv_diff"),
    *("inv_diff_norm", "inv_diff_mom", "inv_diff_mom_norm", "inv_var", "corr", "auto_corr"),
    *("clust_tend", "clust_shade", "clust_prom", "info_corr1", "info_corr2"),
)
_DIRECTIONS = ((0, 1), (1, 1), (1, 0), (1, -1))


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
    # Cutting leaves a margin of one pixel, which a pair further apart may not fit into.
    exact = partial(within_masks, hard) if distance == 1 else hard
    matrices = soft(stacked) if smooth else with_surrogate(exact, soft, stacked)
    matrices = matrices.sum(1, keepdim=True) if merge else matrices
    has_pairs = shares((matrices.sum((2, 3)) > 0).double())
    numbers = torch.arange(1, levels + 1, device=x.device).double()
    highest = (numbers * (matrices.sum((1, 2)) > 0)).amax(1, keepdim=True).clamp_min(1)
    joint = shares(matrices.flatten(0, 1).flatten(1))
    features = _features(joint, levels, highest.expand_as(has_pairs).reshape(-1, 1))
    return (features.view(*has_pairs.shape, -1) * has_pairs[..., None]).sum(1).to(stacked.dtype)


class GLCM(nn.Module):
    """Map ``(B, 1, H, W)``, and any mask, to ``(B, 25)`` with :func:`glcm`.

    Example:
        >>> GLCM()(torch.rand(2, 1, 32, 32)).shape
        torch.Size([2, 25])
    """

    names = tuple(f"cm_{name}" for name in NAMES)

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
    offsets = ((down * distance, across * distance) for down, across in _DIRECTIONS)
    return torch.stack([pair_votes(bins, levels, weights, *offset) for offset in offsets], 1)


def _features(joint: Tensor, levels: int, highest: Tensor) -> Tensor:
    """Describe ``(N, levels²)`` probabilities, given the ``(N, 1)`` highest level of the region."""
    k = torch.arange(levels, dtype=torch.int32, device=joint.device)
    marginal = joint.unflatten(1, (levels, levels)).sum(2)
    by_difference, by_sum = (
        histogram(index.flatten().expand_as(joint).clone(), count, joint)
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
    # Both of the IBSI's mixed entropies equal twice that of the marginal.
    joint_entropy, own_entropy = entropy(joint), entropy(marginal)
    information = 2 * own_entropy - joint_entropy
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
            *(ratio(-information, own_entropy), root(1 - (-2 * information).exp())),
        ],
        1,
    )
