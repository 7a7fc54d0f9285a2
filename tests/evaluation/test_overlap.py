import numpy as np
import pandas as pd
import pytest
import torch
from scipy import ndimage
from scipy.spatial.distance import cdist
from skimage.segmentation import find_boundaries
from sklearn import metrics

from covnet.evaluation.overlap import overlap, overlap_scores


@pytest.fixture
def pairs():
    """Predicted and true blobs, each (3, 120, 160)."""
    rng = np.random.default_rng(0)
    truth, error = ndimage.gaussian_filter(rng.normal(size=(2, 3, 120, 160)), (0, 0, 8, 8))
    return truth + 0.4 * error > 0.02, truth > 0.02


def test_summed_counts_score_as_scikit_learn_does_on_all_pixels(pairs):
    scores = overlap_scores(pd.DataFrame(map(overlap, *pairs)).sum())
    predicted, truth = (mask.ravel() for mask in pairs)
    expected = {
        "dice": metrics.f1_score(truth, predicted),
        "global_accuracy": metrics.accuracy_score(truth, predicted),
        "mean_accuracy": metrics.balanced_accuracy_score(truth, predicted),
        "mean_iou": metrics.jaccard_score(truth, predicted, average="macro"),
        "weighted_iou": metrics.jaccard_score(truth, predicted, average="weighted"),
    }
    assert {name: float(scores[name]) for name in expected} == pytest.approx(expected)


def test_boundary_f1_matches_pairwise_distances(pairs):
    predicted, truth = pairs[0][0], pairs[1][0]
    edges = (np.argwhere(find_boundaries(mask, mode="inner")) for mask in (predicted, truth))
    near = cdist(*edges) <= 0.0075 * 200
    expected = 2 / (1 / near.any(0).mean() + 1 / near.any(1).mean())
    assert 0.1 < expected < 0.9
    counts = overlap(torch.tensor(predicted), torch.tensor(truth))
    assert overlap_scores(list(counts.values()))["boundary_f1"] == pytest.approx(expected)


def test_tables_are_read_by_name_and_arrays_keep_their_leading_axes(pairs):
    table = pd.DataFrame(map(overlap, *pairs))
    by_name = overlap_scores(table.iloc[:, ::-1].assign(patient="a"))
    for name, scores in overlap_scores(np.stack([table.to_numpy()] * 2)).items():
        np.testing.assert_array_equal(scores, [by_name[name]] * 2, strict=True)


@pytest.mark.filterwarnings("error")
def test_empty_masks():
    empty, some = np.zeros((4, 4), bool), np.eye(4, dtype=bool)
    scores = overlap_scores(pd.DataFrame(map(overlap, [empty, empty, some], [empty, some, empty])))
    np.testing.assert_array_equal(scores["dice"], [np.nan, 0, 0])
    np.testing.assert_array_equal(scores["boundary_f1"], [np.nan, 0, 0])
    np.testing.assert_array_equal(scores["mean_accuracy"], [1, 0.5, 0.75])


def test_shapes_must_agree():
    with pytest.raises(ValueError, match="one shape"):
        overlap(np.zeros((4, 4), bool), np.zeros((1, 4), bool))
