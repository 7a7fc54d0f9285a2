import pytest
import torch
import torch.nn.functional as F
from skimage.feature import hog
from sklearn.svm import SVC

from covnet.errors import CovnetError
from covnet.imaging import read_scan
from covnet.segmentation import OpenLungSVM, has_lungs, is_open, lung_area


def test_area_opens_the_middle_of_a_scan(chest):
    slices, lungs = zip(*(chest(size) for size in (0.01, 0.5, 0.9, 1.0, 0.6)), strict=True)
    areas = lung_area(torch.cat(slices))
    torch.testing.assert_close(areas, torch.stack(lungs).float().mean((1, 2)), atol=0.01, rtol=0)
    assert is_open(areas).tolist() == [False, False, True, True, False]


def test_nothing_is_open_without_lungs():
    assert not is_open(torch.zeros(3)).any()
    assert is_open(torch.zeros(0)).shape == (0,)


def test_lungs_are_found_in_an_image_and_at_the_end_of_a_volume(phantom, chest):
    assert has_lungs(phantom.slices[2:3])
    assert has_lungs(torch.cat([chest(0.01)[0]] * 26 + [chest()[0]] * 4))


def test_blanks_have_no_lungs():
    assert not has_lungs(torch.zeros(1, 1, 64, 64))
    assert not has_lungs(torch.ones(1, 1, 64, 64))
    assert not has_lungs(torch.zeros(0, 1, 64, 64))


@pytest.mark.parametrize("size", [32, 64, 128, 512])
def test_noise_has_no_lungs(size):
    assert not has_lungs(torch.rand(5, 1, size, size))
    assert not has_lungs((0.5 + 0.2 * torch.randn(5, 1, size, size)).clamp(0, 1))


def test_an_abdomen_and_a_head_have_no_lungs(chest, ellipse):
    abdomen, _ = chest(0.01)
    assert not has_lungs(abdomen)
    abdomen[0, 0, ellipse(0.3, 0.6, 0.08, 0.1)] = 0.22  # Gas in the stomach.
    assert not has_lungs(abdomen.expand(10, -1, -1, -1))

    head = torch.where(ellipse(0.5, 0.5, 0.4, 0.33), 1.0, 0.22)
    head[ellipse(0.5, 0.5, 0.35, 0.28)] = 0.91
    assert not has_lungs(head[None, None])


@pytest.mark.parametrize("name", ["sars-cov-2", "covid-ct", "lesions/train/images"])
def test_real_chest_images_have_lungs(real_data, name):
    files = sorted(f for f in (real_data / name).rglob("*") if f.suffix in {".png", ".jpg"})
    sample = files[:: len(files) // 50]
    assert sum(has_lungs(read_scan(file).slices) for file in sample) >= 0.98 * len(sample)


def test_svm_matches_scikit_learn_on_scikit_images_hog(chest):
    sizes = torch.tensor([0.2, 0.9, 0.3, 1.0, 0.4, 0.95, 0.25, 0.92])
    slices = F.pad(torch.cat([chest(size)[0] for size in sizes]), (10,) * 4, mode="reflect")
    labels = sizes > 0.5
    fitted = OpenLungSVM()
    fitted.fit(slices[:6].split(4), labels[:6])
    restored = OpenLungSVM()
    restored.load_state_dict(fitted.state_dict())

    features = [hog(s[0].numpy(), 9, (4, 4), (2, 2)) for s in slices.double()]
    reference = SVC(kernel="linear").fit(features[:6], labels[:6]).decision_function(features)
    assert restored(slices).tolist() == pytest.approx(reference, abs=0.01)
    assert torch.equal(restored(slices) > 0, labels)
    assert restored(torch.rand(2, 1, 50, 70)).shape == (2,)


def test_svm_refuses_bad_labels():
    slices = torch.rand(2, 1, 32, 32)
    with pytest.raises(CovnetError, match="both open and closed"):
        OpenLungSVM().fit([slices], torch.tensor([True, True]))
    with pytest.raises(ValueError, match="2 slices for 3 labels"):
        OpenLungSVM().fit([slices], torch.tensor([True, False, True]))
