import pytest
import torch

from covnet.data.phantom import draw_patient
from covnet.imaging import find_scans, read_scan
from covnet.segmentation import unsuitable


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
