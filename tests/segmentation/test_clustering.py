import numpy as np
import pytest
from scipy.optimize import minimize

from covnet.segmentation.classical.clustering import cluster_centres, histogram


@pytest.fixture
def pixels():
    rng = np.random.default_rng(0)
    return rng.normal(rng.choice([40, 125, 210], (20, 20)), 12).clip(0, 255).astype(np.uint8)


def test_fuzzy_centres_minimise_the_objective_over_pixels(pixels):
    # With m = 2 and the best memberships, a pixel costs the harmonic sum of its squared distances.
    def objective(centres):
        return (1 / (1 / (pixels.reshape(-1, 1) - centres) ** 2).sum(1)).sum()

    best = minimize(objective, [30.3, 110.3, 230.3], method="Nelder-Mead").x
    np.testing.assert_allclose(cluster_centres(*histogram(pixels), 3), best, atol=0.02)
