import pytest
import torch

from covnet.errors import CovnetError
from covnet.segmentation import Involvement, involvement


@pytest.fixture
def lungs():
    """1,000 voxels of right lung and 500 of left, both left of the image's centre."""
    lungs = torch.zeros(2, 50, 100, dtype=torch.bool)
    lungs[..., 5:15] = lungs[..., 20:25] = True
    return lungs


def first_voxels(mask, count):
    return mask & (mask.flatten().cumsum(0) <= count).view_as(mask)


@pytest.mark.parametrize(
    ("voxels", "grade"),
    [(0, 0), (2, 0), (3, 1), (124, 1), (125, 2), (249, 2), (250, 3), (374, 3), (375, 4), (500, 4)],
)
def test_the_worse_lung_sets_the_grade(lungs, voxels, grade):
    lesions = first_voxels(lungs & (torch.arange(100) > 17), voxels)
    assert involvement(lungs, lesions) == Involvement(voxels / 1500, 0, voxels / 500, f"CT-{grade}")
    assert involvement(lungs.flip(-1), lesions.flip(-1)).right_share == voxels / 500


def test_lungs_that_touch_are_still_two(lungs):
    lesions = lungs & (torch.arange(100) > 17)
    lungs[:, :2, 15:20] = True
    result = involvement(lungs, lesions)
    assert result.right_share == 0
    assert result.left_share > 0.95


def test_a_single_lung_is_not_cut_in_two(ellipse):
    lung = ellipse(0.5, 0.7, 0.3, 0.15)[None]
    result = involvement(lung, lung & (torch.arange(160) > 120))
    assert (result.right_share, result.left_share) == (0, result.lesion_share)


def test_lesions_outside_the_lungs_do_not_count(lungs):
    assert involvement(lungs, ~lungs) == Involvement(0, 0, 0, "CT-0")


def test_no_lungs_get_no_grade(lungs):
    with pytest.raises(CovnetError, match="No lungs found"):
        involvement(torch.zeros_like(lungs), lungs)


def test_volumes_and_shares_follow_each_slices_voxel_volume(lungs):
    lesions = lungs.clone()
    lesions[1] = False
    assert involvement(lungs, lesions).lung_ml is None
    assert involvement(lungs, lesions, 0.25) == Involvement(0.5, 0.5, 0.5, "CT-3", 375, 187.5)
    uneven = involvement(lungs, lesions, torch.tensor([0.25, 0.75]))
    assert uneven == Involvement(0.25, 0.25, 0.25, "CT-2", 750, 187.5)
    assert involvement(lungs, lesions, 1e-6).lesion_share == pytest.approx(0.5)


@pytest.mark.parametrize("voxel_ml", [0, float("nan"), [1, 1, 1], [1, -1]])
def test_bad_voxel_volumes_are_refused(lungs, voxel_ml):
    with pytest.raises(ValueError, match="positive voxel volume"):
        involvement(lungs, lungs, voxel_ml)
