import cv2
import numpy as np
import pytest
from sklearn.metrics.cluster import pair_confusion_matrix

from covnet.data.patients import SIGNATURE_BYTES, infer_patients, inferring, signature
from covnet.data.patients.likeness import Likeness
from covnet.data.phantom import draw_patient
from covnet.data.sets.covid_ct import patient_ids
from covnet.imaging import find_scans, read_scan
from covnet.imaging.identifiers import identifier

PATIENTS, SLICES = 12, 8
TRUTH = np.repeat(np.arange(PATIENTS), SLICES)
RUNS = [(row, row + 1) for row in range(len(TRUTH) - 1) if TRUTH[row] == TRUTH[row + 1]]


@pytest.fixture(scope="module")
def slices():
    scans = [draw_patient(p, diseased=p % 2 == 1, slices=SLICES).slices for p in range(PATIENTS)]
    return np.concatenate(scans)


@pytest.fixture(scope="module")
def loose():
    """Shuffled slices and their patients. A crop of its own hides each from many of its scan."""
    rng = np.random.default_rng(2)
    scans = np.concatenate(
        [draw_patient(p, diseased=False, slices=16, size=96).slices for p in range(16)]
    )
    order = rng.permutation(len(scans))
    corners = rng.integers(18, size=(len(scans), 2))
    crops = [scans[row, y : y + 78, x : x + 78] for row, (y, x) in zip(order, corners, strict=True)]
    return crops, order // 16


def infer(images, folders=None):
    signatures = np.stack([signature(grey.astype(np.float32) / 255) for grey in images])
    return infer_patients(signatures, folders or ["scans"] * len(images))


def infer_tree(folder):
    paths = [source.path for source in find_scans(folder).sources]
    signatures = np.stack([signature(read_scan(path).slices[0, 0].numpy()) for path in paths])
    return paths, infer_patients(signatures, [str(path.parent) for path in paths])


def precision_and_recall(truth, groups):
    (_, merged), (missed, found) = pair_confusion_matrix(truth, groups)
    return found / (found + merged), found / (found + missed)


def recompressed(grey):
    data = cv2.imencode(".jpg", grey, [cv2.IMWRITE_JPEG_QUALITY, 40])[1]
    return cv2.imdecode(data, cv2.IMREAD_GRAYSCALE)


@pytest.mark.parametrize("shape", [(1, 1), (7, 300), (512, 512)])
def test_a_signature_has_a_fixed_length(shape):
    result = signature(np.random.default_rng(0).random(shape, dtype=np.float32))
    assert (result.shape, result.dtype) == ((SIGNATURE_BYTES,), np.uint8)


def test_scans_in_file_order_are_recovered(slices):
    np.testing.assert_array_equal(infer(slices), TRUTH)


def test_folders_may_be_patients_whose_files_are_in_any_order(slices):
    order = np.lexsort((np.random.default_rng(0).random(len(TRUTH)), TRUTH))
    np.testing.assert_array_equal(infer(slices[order], [str(p) for p in TRUTH]), TRUTH)


def test_shuffled_files_are_grouped_by_likeness_and_repeatably(slices):
    order = np.random.default_rng(0).permutation(len(TRUTH))
    groups = infer(slices[order])
    assert min(precision_and_recall(TRUTH[order], groups)) > 0.8
    assert list(dict.fromkeys(groups)) == list(range(groups.max() + 1))
    np.testing.assert_array_equal(infer(slices[order]), groups)


def test_fragments_are_joined_where_file_order_is_lost(loose):
    images, truth = loose
    assert min(precision_and_recall(truth, infer(images))) > 0.85
    # Files in a folder each have no order to lose, so look-alikes are all that is joined.
    alone = infer(images, [str(row) for row in range(len(truth))])
    assert precision_and_recall(truth, alone)[1] < 0.78


def test_joining_fragments_leaves_a_small_class_a_group_for_each_fold(loose):
    images, truth = loose
    rare = np.isin(truth, [9, 10, 11])
    groups = infer(images, np.where(rare, "rare", "common").tolist())
    assert len(set(groups[rare])) >= 5


def test_a_patient_who_comes_back_is_one_group(slices):
    # Other levels of the same chest, with a tighter crop and another window.
    again = draw_patient(2, diseased=False, slices=7, size=160).slices[:, 8:-6, 4:-4]
    groups = infer([*slices, *(0.8 * again)])
    np.testing.assert_array_equal(groups, [*TRUTH, *[2] * len(again)])


def test_duplicates_join_their_originals_across_folders(slices):
    copies = {
        3: slices[3],
        20: cv2.resize(slices[20], (200, 170)),
        45: np.clip(1.1 * slices[45] + 10, 0, 255),
        70: recompressed(slices[70]),
        90: slices[90, 5:-3, 2:-4],
    }
    folders = ["first"] * len(slices) + ["second"] * len(copies)
    groups = infer([*slices, *copies.values()], folders)
    np.testing.assert_array_equal(groups, [*TRUTH, *TRUTH[list(copies)]])


def test_a_stray_file_does_not_cut_a_scan(slices):
    stray = draw_patient(99, diseased=False, slices=1).slices[0]
    groups = infer(np.insert(slices, 20, stray, axis=0))
    np.testing.assert_array_equal(np.delete(groups, 20), TRUTH)


def test_strangers_stay_apart():
    groups = infer([draw_patient(p, diseased=False, slices=1).slices[0] for p in range(60)])
    assert groups.max() + 1 >= 50
    assert np.bincount(groups).max() <= 4


def test_noise_is_not_mistaken_for_a_series():
    groups = infer(np.random.default_rng(0).integers(256, size=(30, 64, 64)))
    assert np.bincount(groups).max() <= 2


@pytest.mark.parametrize("contrast", [0, 200], ids=["blank", "placeholder"])
def test_an_image_in_every_scan_does_not_chain_them(slices, contrast):
    filler = contrast * np.tri(128, dtype=np.uint8)
    places = np.arange(4, len(slices), SLICES)
    groups = infer(np.insert(slices, places, filler, axis=0))
    groups = np.delete(groups, places + np.arange(len(places)))
    assert precision_and_recall(TRUTH, groups) == (1, 1)


def test_blank_images_join_only_their_copies():
    assert infer([np.full((20, 20), grey) for grey in (0, 90, 0, 255)]).tolist() == [0, 1, 0, 2]


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ([0], [0]),
        ([0, 0], [0, 0]),
        ([3, 11], [0, 1]),
        ([3, 4], [0, 0]),
        ([3, 4, 11, 12], [0, 0, 1, 1]),
        (range(8), [0] * 8),
    ],
)
def test_tiny_sets(slices, rows, expected):
    assert infer(slices[list(rows)]).tolist() == expected


def test_no_slices_give_no_groups():
    assert infer_patients(np.empty((0, SIGNATURE_BYTES), np.uint8), []).shape == (0,)


def test_wrong_shapes_are_refused():
    with pytest.raises(ValueError, match=r"\(H, W\)"):
        signature(np.zeros((1, 8, 8), np.float32))
    with pytest.raises(ValueError, match="one for each file"):
        infer_patients(np.zeros((2, SIGNATURE_BYTES), np.uint8), ["scans"])


def test_sars_cov_2(real_data):
    paths, groups = infer_tree(real_data / "sars-cov-2")
    assert 60 <= groups.max() + 1 <= 130
    assert np.bincount(groups).max() <= len(groups) / 10
    group = {path.stem: number for path, number in zip(paths, groups, strict=True)}
    assert group["Non-Covid (847)"] == group["Non-Covid (949)"]
    assert group["Covid (128)"] == group["Covid (129)"]


def test_covid_ct_with_its_ids_hidden(real_data):
    paths, groups = infer_tree(real_data / "covid-ct" / "Images-processed")
    ids = patient_ids(real_data / "covid-ct")
    precision, recall = precision_and_recall([ids[identifier(path.name)] for path in paths], groups)
    assert recall > 0.9
    assert precision > 0.45
    group = {path.name: number for path, number in zip(paths, groups, strict=True)}
    assert group["kjr-21-e24-p5-29.png"] == group["71%0.jpg"]


def test_look_alikes_of_one_scanner_form_no_chain(monkeypatch, slices):
    """Each patient is made a doubtful match for every other, in two class folders."""
    real = inferring.compare
    monkeypatch.setattr(inferring, "_join_runs", lambda groups, _: groups.join(RUNS) or False)
    monkeypatch.setattr(inferring, "_match_threshold", lambda _: Likeness(0.55, 7.0))
    monkeypatch.setattr(inferring, "compare", lambda a, b: real(a, b)._replace(anatomy=0.6))
    folders = ["ab"[patient % 2] for patient in TRUTH]
    groups = infer(slices, folders)
    assert np.bincount(groups).max() == 3 * SLICES
    assert len(set(zip(groups, folders, strict=True))) == len(set(groups))
