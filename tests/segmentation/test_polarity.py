import pytest
import torch

from covnet.data.phantom import draw_patient
from covnet.imaging import find_scans, read_scan
from covnet.segmentation import unsuitable
from covnet.segmentation.inference.polarity import is_inverted


@pytest.mark.parametrize(("size", "count"), [(48, 1), (128, 1), (256, 9)])
def test_an_inverted_chest_is_refused(size, count):
    for seed in range(4):
        levels = draw_patient(seed, diseased=seed % 2 == 1, slices=count, size=size).slices
        slices = torch.from_numpy(levels)[:, None] / 255
        assert unsuitable(slices) is None
        assert "inverted" in unsuitable(1 - slices)
        assert "inverted" not in str(unsuitable(slices.mT))


@pytest.mark.parametrize("name", ["sars-cov-2", "cc-ccii", "covid-ct/Images-processed"])
def test_real_slices_are_told_from_their_negatives(name, real_data):
    images = [read_scan(source).slices for source in find_scans(real_data / name).sources[::25]]
    assert not any("inverted" in str(unsuitable(image)) for image in images)
    assert sum(unsuitable(1 - image) is not None for image in images) >= 0.95 * len(images)


def test_a_chest_that_is_symmetric_from_front_to_back_is_not_taken_for_inverted():
    for seed in range(40):
        levels = draw_patient([0, seed], diseased=False, slices=3, size=64).slices
        assert not any(is_inverted(one[None, None] / 255) for one in torch.from_numpy(levels))
