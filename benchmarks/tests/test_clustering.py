import numpy as np
import pytest
import torch
from sklearn.cluster import KMeans
from sklearn.metrics import davies_bouldin_score, silhouette_score

from benchmarks.clustering import cluster_validity
from covnet.errors import CovnetError


@pytest.fixture
def pixels():
    rng = np.random.default_rng(0)
    return rng.normal(rng.choice([40, 125, 210], (20, 20)), 12).clip(0, 255).astype(np.uint8)


def test_measures_match_scikit_learn_over_pixels(pixels):
    table = cluster_validity(torch.tensor(pixels)[None, None] / 255).set_index(["method", "k"])
    points = pixels.reshape(-1, 1).astype(float)
    model = KMeans(3, n_init=3, random_state=0).fit(points)
    groups = sorted((points[model.labels_ == label] for label in range(3)), key=np.mean)
    gap = min(groups[i + 1].min() - groups[i].max() for i in range(2))

    row = table.loc["k-means", 3]
    assert row.davies_bouldin == pytest.approx(davies_bouldin_score(points, model.labels_))
    assert row.silhouette == pytest.approx(silhouette_score(points, model.labels_))
    assert row.dunn == pytest.approx(gap / max(map(np.ptp, groups)))
    assert row.inertia == pytest.approx(model.inertia_ / len(points))
    assert list(table.index[table.elbow]) == [("fuzzy c-means", 3), ("k-means", 3)]


def test_refuses_what_cannot_be_clustered():
    with pytest.raises(CovnetError, match="at least 2"):
        cluster_validity(torch.rand(1, 1, 8, 8), ks=[1, 2])
    with pytest.raises(CovnetError, match="grey levels"):
        cluster_validity(torch.zeros(1, 1, 8, 8))
