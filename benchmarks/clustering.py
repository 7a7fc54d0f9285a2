"""COV-CAF's measures of how well grey levels cluster, computed on each slice's histogram."""

from collections.abc import Iterable

import numpy as np
import pandas as pd
from torch import Tensor

from covnet.errors import CovnetError
from covnet.segmentation.classical.clustering import Floats, cluster_centres, grey_levels, histogram


def cluster_validity(slices: Tensor, ks: Iterable[int] = (2, 3, 4, 5)) -> pd.DataFrame:
    """Compare fuzzy c-means with k-means, and numbers of clusters, on some slices.

    Each slice is clustered alone, and a pixel belongs to the nearest centre.

    Args:
        slices: ``(B, 1, H, W)`` in [0, 1].
        ks: The numbers of clusters to try, each at least 2.

    Returns:
        A row per ``method`` and ``k``, with the mean over the slices of ``davies_bouldin`` (lower
        is better), ``silhouette`` and ``dunn`` (higher is better), and ``inertia``, the mean
        squared distance in grey levels to the cluster's mean. ``elbow`` marks the ``k`` whose
        inertia lies furthest below the line from the method's first to its last.
    """
    ks = sorted(set(ks))
    if not ks or ks[0] < 2:
        raise CovnetError(f"Give numbers of clusters that are at least 2, not {ks}.")
    histograms = [histogram(pixels) for pixels in grey_levels(slices)]
    histograms = [(levels, counts) for levels, counts in histograms if len(levels) > ks[-1]]
    if not histograms:
        raise CovnetError(f"No slice has more than {ks[-1]} grey levels to cluster.")
    tables = []
    for method, fuzzy in (("fuzzy c-means", True), ("k-means", False)):
        table = pd.DataFrame(
            pd.DataFrame(_validity(*counts, k, fuzzy) for counts in histograms).mean() for k in ks
        )
        inertia = table["inertia"].to_numpy()
        sag = np.interp(ks, [ks[0], ks[-1]], inertia[[0, -1]]) - inertia
        table["elbow"] = (sag == sag.max()) & (sag > 0)
        table.insert(0, "k", ks)
        table.insert(0, "method", method)
        tables.append(table)
    return pd.concat(tables, ignore_index=True)


def _validity(levels: Floats, counts: Floats, k: int, fuzzy: bool) -> dict[str, float]:
    nearest = np.abs(levels - cluster_centres(levels, counts, k, fuzzy=fuzzy)[:, None]).argmin(0)
    labels = np.unique(nearest, return_inverse=True)[1]  # A centre may attract no grey.
    members = np.eye(labels.max() + 1)[:, labels] * counts
    sizes = members.sum(1)
    means = members @ levels / sizes
    offsets = levels - means[labels]

    scatter = members @ np.abs(offsets) / sizes
    apart = np.abs(means - means[:, None])
    np.fill_diagonal(apart, np.inf)
    davies_bouldin = ((scatter + scatter[:, None]) / apart).max(1).mean()

    distances = np.abs(levels - levels[:, None])
    totals = members @ distances
    within = totals[labels, np.arange(len(levels))] / np.maximum(sizes[labels] - 1, 1)
    other = np.where(members > 0, np.inf, totals / sizes[:, None]).min(0)
    silhouettes = np.where(sizes[labels] > 1, (other - within) / np.maximum(within, other), 0)

    together = labels == labels[:, None]
    return {
        "davies_bouldin": float(davies_bouldin),
        "silhouette": float(np.average(silhouettes, weights=counts)),
        "dunn": float(distances[~together].min() / distances[together].max()),
        "inertia": float(np.average(offsets**2, weights=counts)),
    }
