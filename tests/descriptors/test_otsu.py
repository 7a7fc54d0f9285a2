import itertools

import numpy as np
import pytest
import torch
from skimage.filters import threshold_multiotsu

from covnet.descriptors.otsu import otsu_thresholds
from tests.descriptors import references
from tests.descriptors.images import textures


@pytest.mark.parametrize("thresholds", [1, 2, 4])
def test_equals_a_search_of_every_choice(thresholds):
    counts = np.random.default_rng(thresholds).integers(1, 1000, (5, 12))

    def spread(row, cuts):
        classes = np.split(np.arange(12), np.array(cuts) + 1)
        return sum(np.repeat(levels, row[levels]).var() * row[levels].sum() for levels in classes)

    choices = list(itertools.combinations(range(11), thresholds))
    expected = [list(min(choices, key=lambda cuts: spread(row, cuts))) for row in counts]
    assert otsu_thresholds(torch.from_numpy(counts), thresholds).tolist() == expected


def test_equals_scikit_image():
    levels = references.grey_levels(textures(1).numpy())
    counts = torch.from_numpy(np.bincount(levels.ravel(), minlength=256))
    assert (
        otsu_thresholds(counts[None], 2)[0].tolist() == threshold_multiotsu(levels.ravel()).tolist()
    )
