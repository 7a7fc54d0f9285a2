import numpy as np
import pytest
from scipy import ndimage
from skimage.filters import threshold_otsu
from skimage.segmentation import clear_border
from sklearn.ensemble import ExtraTreesClassifier
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import StratifiedGroupKFold, cross_val_predict

from covnet.data.phantom import draw_patient

PATIENTS, SLICES = 160, 2


@pytest.fixture(scope="module")
def cohort():
    return [draw_patient(p, diseased=p % 2 == 1, slices=SLICES, size=64) for p in range(PATIENTS)]


def auc_on_new_patients(features):
    patients = np.repeat(np.arange(PATIENTS), SLICES)
    forest = ExtraTreesClassifier(30, random_state=0)
    scores = cross_val_predict(
        forest,
        features,
        patients % 2,
        groups=patients,
        cv=StratifiedGroupKFold(4),
        method="predict_proba",
    )
    return roc_auc_score(patients % 2, scores[:, 1])


def histogram(values):
    return np.histogram(values, bins=32, range=(0, 256))[0]


@pytest.mark.parametrize("size", [32, 48, 97, 512])
def test_every_diseased_slice_has_lesions_inside_its_lungs(size):
    phantom = draw_patient([3, size], diseased=True, slices=3, size=size)
    assert phantom.slices.shape == phantom.lungs.shape == phantom.lesions.shape == (3, size, size)
    assert phantom.slices.dtype == np.uint8
    assert phantom.lungs.dtype == phantom.lesions.dtype == bool
    assert phantom.lesions.any(axis=(1, 2)).all()
    assert not (phantom.lesions & ~phantom.lungs).any()
    clear = phantom.lungs & ~phantom.lesions
    assert phantom.slices[phantom.lesions].mean() > phantom.slices[clear].mean() + 25


def test_the_seed_settles_the_patient():
    first, again, other = (draw_patient(seed, diseased=True, size=48) for seed in (1, 1, 2))
    np.testing.assert_array_equal(first.slices, again.slices)
    assert (first.lungs != other.lungs).mean() > 0.02


def test_disease_only_rearranges_the_grey_values_of_the_lungs():
    healthy, diseased = (draw_patient(5, diseased=flag) for flag in (False, True))
    assert not healthy.lesions.any()
    np.testing.assert_array_equal(healthy.lungs, diseased.lungs)
    np.testing.assert_array_equal(healthy.slices[~healthy.lungs], diseased.slices[~healthy.lungs])
    for first, second in zip(healthy.slices, diseased.slices, strict=True):
        np.testing.assert_array_equal(np.sort(first, axis=None), np.sort(second, axis=None))


def test_the_histogram_does_not_give_the_label_away(cohort):
    features = [histogram(grey) for phantom in cohort for grey in phantom.slices]
    assert auc_on_new_patients(features) == pytest.approx(0.5, abs=0.12)


def test_texture_does_give_the_label(cohort):
    features = [
        histogram(
            8 * ndimage.morphological_gradient(grey, 2)[ndimage.binary_erosion(lungs)].clip(0, 31)
        )
        for phantom in cohort
        for grey, lungs in zip(phantom.slices, phantom.lungs, strict=True)
    ]
    assert auc_on_new_patients(features) > 0.95


def test_a_threshold_finds_the_lungs(cohort):
    for phantom in cohort[:40]:
        for grey, lungs in zip(phantom.slices, phantom.lungs, strict=True):
            found = ndimage.binary_fill_holes(clear_border(grey < threshold_otsu(grey)))
            assert 2 * (found & lungs).sum() / (found.sum() + lungs.sum()) > 0.85


def test_slices_run_head_first_with_the_front_up():
    phantom = draw_patient(0, diseased=False)
    areas = phantom.lungs.sum(axis=(1, 2))
    assert areas[0] < 0.8 * areas.max()
    # The diaphragm leaves the lungs at the back.
    middle, base = (ndimage.center_of_mass(phantom.lungs[index])[0] for index in (3, -1))
    assert base > middle
    assert phantom.slices[:, 0, 0].mean() == pytest.approx(255 * 350 / 1500, abs=5)  # Air.


@pytest.mark.parametrize(("setting", "message"), [({"slices": 0}, "slice"), ({"size": 8}, "size")])
def test_impossible_settings_are_refused(setting, message):
    with pytest.raises(ValueError, match=message):
        draw_patient(0, diseased=False, **setting)
