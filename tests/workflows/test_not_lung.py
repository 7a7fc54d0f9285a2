"""Heads, fields of view, fluid and wrong headers, through the commands."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import ndimage

import covnet
from covnet.data.items import Item
from covnet.data.phantom import draw_patient
from covnet.imaging import find_scans, lung_window, read_mask, read_scan
from covnet.inference.inputs import read_chest
from covnet.inference.predictor import needs_of
from covnet.segmentation import (
    Caution,
    Unsuitable,
    builtin_masker,
    densities,
    examine,
    involvement,
    unsuitable,
)
from covnet.segmentation.inference.field import Field
from covnet.segmentation.measuring.density import noise_level
from covnet.segmentation.measuring.doubtful_areas import air_beside_lungs
from tests.imaging.chests import whole_chest
from tests.runs import contents
from tests.scans import write_dicom, write_nifti

PATIENT = draw_patient(1, diseased=True, slices=10, size=128)
HU = (PATIENT.slices / 255 * 1500 - 1250).round().astype("int16")
SPACING = (25.0, 2.6, 2.6)


@pytest.fixture
def measured(tmp_path):
    """Gives a volume's row in `segment`'s table, or its refusal."""

    def measure(hu, spacing=SPACING):
        name = str(len(list(tmp_path.glob("*.nii"))))
        path = write_nifti(tmp_path / f"{name}.nii", np.int16(hu), spacing=spacing)
        found = covnet.segment("builtin", path, out=tmp_path / name, precision="32-true")
        return found.failures[0] if found.failures else found.scans.iloc[0]

    return measure


def widened(hu, times):
    margin = int(hu.shape[1] * (times - 1) / 2)
    return np.pad(hu, [(0, 0), (margin, margin), (margin, margin)], constant_values=-1000)


def in_circle(hu, radius=1.0, shift=0.0):
    rows, columns = np.ogrid[-1 : 1 : hu.shape[1] * 1j, -1 : 1 : hu.shape[2] * 1j]
    return np.where(np.hypot(rows, columns - shift) > radius, -3024, hu)


def closed(hu):
    """Add an empty slice at each end, since a phantom's lungs are open in every slice."""
    return np.pad(hu, [(1, 1), (0, 0), (0, 0)], constant_values=-1000)


def with_fluid(where, density=10):
    space = ndimage.binary_dilation(PATIENT.lungs, np.ones((1, 3, 3))) & where
    return np.where(space, np.random.default_rng(0).normal(density, 10, HU.shape), HU)


def test_a_wide_field_gives_what_a_close_one_does(measured):
    close, wide = measured(HU), measured(widened(HU, 3))
    assert wide.lung_ml == pytest.approx(close.lung_ml, rel=0.03)
    assert wide.lesion_ml == pytest.approx(close.lesion_ml, rel=0.15)


def test_cut_out_lungs_are_refused_as_such_and_their_field_holds_both():
    cut_out = torch.from_numpy(PATIENT.slices * PATIENT.lungs)[:, None] / 255
    assert {unsuitable(image) for image in cut_out[::3].split(1)} == {Unsuitable.CUT_OUT}
    wide = torch.nn.functional.pad(cut_out, (64,) * 4)
    assert Field.of(wide).crop(wide).count_nonzero() == cut_out.count_nonzero()


def test_air_counts_as_left_out_only_within_the_body_and_beside_the_lungs():
    slices = torch.full((3, 1, 64, 64), 0.15)
    slices[..., 4:60, 4:60] = 0.85
    slices[:, :, 10:30, 10:30] = slices[:, :, 45:55, 45:55] = 0.15
    lungs = torch.zeros(3, 64, 64, dtype=torch.bool)
    lungs[1:, 10:30, 10:30] = True
    assert air_beside_lungs(slices, lungs) == 0.5


def test_a_new_classifier_crops_a_wide_field_and_a_stored_one_does_not(trained, tmp_path):
    item = Item(find_scans(write_nifti(tmp_path / "a.nii", widened(HU, 3))).sources[0], "")

    def seen_by(run):
        return read_chest(item, needs_of(covnet.load(run)), None).scan.slices

    checkpoint = torch.load(trained / "best.ckpt")
    checkpoint["covnet"]["format"] = 3
    del checkpoint["covnet"]["usual_field"]
    torch.save(checkpoint, tmp_path / "stored.ckpt")
    close, whole = seen_by(trained), seen_by(tmp_path / "stored.ckpt")
    assert whole.shape[2:] == (384, 384)
    assert close.shape[2:] == pytest.approx((128, 128), abs=20)
    assert int((close > 0.6).sum()) == pytest.approx(int((whole > 0.6).sum()), rel=0.02)


@pytest.mark.parametrize(
    "framed",
    [
        in_circle,
        lambda hu: in_circle(hu, 0.9),
        lambda hu: in_circle(hu, 1.1),
        lambda hu: in_circle(hu, 0.9, shift=0.08),
        lambda hu: in_circle(hu)[:, 10:-10],
        lambda hu: np.pad(in_circle(hu), [(0, 0), (0, 0), (0, 24)], constant_values=-1024),
    ],
)
def test_the_rim_of_a_round_field_is_no_lesion(framed, measured):
    clear = draw_patient(2, diseased=False, slices=6, size=256, decoys=False).slices / 255
    row = measured(framed((clear * 1500 - 1250)[:, 53:203, 53:203]))
    assert row.lesion_share < 0.01
    assert "field of view cuts" in row.caution


@pytest.mark.parametrize("density", [0, 15, 35, 50])
@pytest.mark.parametrize("where", [np.s_[:, 64:], np.s_[64:, :64]], ids=["lung", "lobe"])
def test_an_airless_lung_or_lobe_never_lowers_the_grade(where, density, measured):
    region = np.zeros(HU.shape[1:], bool)
    region[where] = True
    row = measured(closed(with_fluid(region, density)))
    assert (row.grade, Caution.AIRLESS_AREAS in row.caution) == ("", True)


def test_one_lung_keeps_its_share_and_the_missing_one_has_none(measured):
    plain, one_lung = measured(HU), measured(np.where(np.arange(128) > 62, 40, HU))
    assert np.isnan(one_lung.left_share)
    assert one_lung.right_share == pytest.approx(plain.right_share, abs=0.05)
    assert "only one" in one_lung.caution


def test_an_airless_lung_leaves_the_other_lungs_share_as_it_is(measured):
    plain, row = measured(HU), measured(with_fluid(np.arange(128) > 64))
    assert row.right_share == pytest.approx(plain.right_share, abs=0.05)


def test_a_whole_chest_gets_a_grade_and_no_caution(measured):
    row = measured(closed(HU))
    truth = involvement(torch.from_numpy(PATIENT.lungs), torch.from_numpy(PATIENT.lesions))
    assert (row.grade, row.caution) == (truth.grade, "")


def test_lungs_without_air_get_no_answer(measured):
    assert "needs an axial chest CT" in measured(with_fluid(True, 30))


@pytest.mark.parametrize("side", ["right", "left"])
def test_one_lung_keeps_its_side_wherever_it_lies(side):
    lung = torch.from_numpy(whole_chest()[6:18, :, :] < -500)
    lung &= torch.from_numpy(ndimage.binary_fill_holes(whole_chest()[12] > -500))
    lung = lung[..., :45] if side == "right" else lung[..., 51:]
    for padding in ((0, 90), (90, 0)):
        moved = torch.nn.functional.pad(lung, padding)
        assert getattr(involvement(moved, moved), f"{side}_share") == 1


def test_the_lung_bases_of_an_abdomen_get_no_answer(measured):
    bases = np.concatenate([HU[-1:], np.repeat(np.where(PATIENT.lungs, 50, HU)[-1:], 11, 0)])
    assert "small part of the lungs" in measured(bases, (10.0, 2.6, 2.6))


@pytest.mark.parametrize("turns", [1, 2, 3])
def test_a_header_that_the_anatomy_contradicts_is_refused(turns, tmp_path):
    write_dicom(tmp_path / "ct", np.rot90(whole_chest(), turns, (1, 2)))
    (failure,) = covnet.segment("builtin", tmp_path / "ct", out=tmp_path / "out").failures
    assert "anatomy contradicts" in failure
    assert not contents(tmp_path / "out")


def test_a_mirrored_chest_is_cautioned_by_both_commands(measured, trained, tmp_path):
    assert "swap" not in measured(whole_chest()).caution
    assert "swap left and right" in measured(whole_chest()[..., ::-1]).caution
    assert "swap left" in covnet.predict(trained, tmp_path / "1.nii").scans["caution"][0]


def test_a_short_volume_gets_a_caution_and_no_grade(measured, trained, tmp_path):
    row = measured(HU[4:7], (5.0, 2.6, 2.6))
    assert (row.grade, row.caution) == ("", Caution.PART_OF_LUNGS)
    assert Caution.PART_OF_LUNGS in covnet.predict(trained, tmp_path / "0.nii").scans["caution"][0]
    assert measured(closed(HU), (6.0, 0.9, 0.9)).grade == measured(closed(HU)).grade != ""  # infant


@pytest.mark.parametrize(
    ("part", "caution"),
    [
        (np.s_[:6], Caution.PART_OF_LUNGS),
        (np.s_[6:], Caution.PART_OF_LUNGS),
        (np.s_[:, 40:88, 38:90], Caution.FIELD_CUTS_LUNGS),
        (np.s_[:, :, :92], Caution.FIELD_CUTS_LUNGS),
        (np.s_[:, :, :62], Caution.ONE_LUNG),
    ],
)
def test_a_part_of_the_lungs_gets_a_caution_and_no_grade(part, caution, measured):
    row = measured(closed(HU)[part])
    assert (row.grade, caution in row.caution) == ("", True)


@pytest.mark.parametrize(
    ("fact", "named"),
    [
        ({"sharp_kernel": "B70F"}, "B70F"),
        ({"hu_estimated": True}, "estimated"),
        ({"kev": 40}, "40"),
    ],
)
def test_what_biases_the_densities_is_named_and_costs_no_grade(fact, named, tmp_path):
    scan = read_scan(write_nifti(tmp_path / "a.nii", closed(HU), spacing=SPACING))
    findings = examine(builtin_masker(), replace(scan, **fact))
    (caution,) = findings.cautions
    assert caution.startswith("laa950")
    assert named in caution
    assert findings.involvement.grade


def test_noise_biases_the_densities_and_heavy_noise_costs_the_grade(measured):
    noise = np.random.default_rng(0).normal(0, 70, HU.shape)
    lungs = torch.from_numpy(PATIENT.lungs)
    assert noise_level(torch.from_numpy(noise - 800)[:, None], lungs) == pytest.approx(70, rel=0.05)
    noisy, very_noisy = (measured(closed(HU + times * noise)) for times in (0.8, 2))
    assert (noisy.grade, "biased by noise" in noisy.caution) == ("CT-1", True)
    assert (very_noisy.grade, Caution.HEAVY_NOISE in very_noisy.caution) == ("", True)


def test_an_orientation_that_the_anatomy_contradicts_is_refused(tmp_path):
    np.save(file := tmp_path / "ct.npy", whole_chest())
    np.save(one := tmp_path / "slice.npy", HU[4])
    assert not covnet.segment("builtin", file, one, out=tmp_path / "a", orientation="IPL").failures
    (failure,) = covnet.segment("builtin", file, out=tmp_path / "b", orientation="ILP").failures
    assert "anatomy contradicts" in failure


def test_densities_are_those_of_the_written_masks(measured, tmp_path):
    row, scan = measured(HU), read_scan(tmp_path / "0.nii")
    lungs, lesions = (
        read_mask(tmp_path / f"0/0_{kind}.nii.gz", scan).numpy() > 0
        for kind in ("lungs", "lesions")
    )
    hu, columns = scan.hu[:, 0].numpy(), np.arange(128)
    for side, where in {"": True, "right_": columns < 64, "left_": columns >= 64}.items():
        own, ill = hu[lungs & where], hu[lesions & where]
        assert row[f"{side}mean_hu"] == pytest.approx(own.mean(), abs=1)
        assert row[f"{side}perc15_hu"] == pytest.approx(np.percentile(own, 15), abs=6)
        shares = np.array([sum(own < -950), sum(ill < -300), sum(ill >= -300)]) / len(own)
        names = ("laa950", "ground_glass_share", "consolidation_share")
        assert [row[side + name] for name in names] == pytest.approx(shares, abs=2e-3)


def test_densities_weigh_slices_by_their_thickness_and_need_hu(tmp_path):
    hu = torch.tensor([-1000, -600]).view(2, 1, 1, 1)
    found = densities(hu, hu[:, 0] < 0, hu[:, 0] > 0, torch.tensor([3.0, 1.0]))
    assert (found["mean_hu"], found["laa950"]) == (-900, 0.75)
    Image.fromarray(PATIENT.slices[4]).save(tmp_path / "a.png")
    scans = covnet.segment("builtin", tmp_path / "a.png", out=tmp_path / "out").scans
    assert scans["mean_hu"].isna().all()


def test_real_heads_abdomens_and_fluid(real_data, measured):
    for name in ("head", "abdomen"):
        scan = read_scan(real_data / f"not-chest/{name}.nii.gz")
        assert isinstance(measured(scan.hu[:, 0], scan.spacing), str)
    head = read_scan(real_data / "not-chest/head.nii.gz").hu
    assert all(unsuitable(one) for one in lung_window(head).split(1))
    chest = read_scan(real_data / "dicom").hu[:, 0, ::2, ::2].numpy()
    plain, both = measured(chest), measured(np.concatenate([head[:, 0], chest]))
    assert both.lesion_ml == pytest.approx(plain.lesion_ml, rel=0.05)
    inside = ndimage.binary_fill_holes(chest > -400, np.ones((3, 3, 3)) * [[[0]], [[1]], [[0]]])
    behind = inside & (chest < -200) & (np.arange(256)[:, None] > 150)
    for density in (10, 45):
        row = measured(np.where(behind, density, chest))
        assert (row.grade, "may be fluid" in row.caution) == ("", True)


def test_a_real_chests_bullae_count_or_get_a_caution(real_data, measured):
    hu = read_scan(real_data / "dicom").hu[::2, :, ::2, ::2]
    lungs, chest = builtin_masker().segment(lung_window(hu))[0].numpy(), hu[:, 0].numpy()
    assert Caution.AIR_LEFT_OUT not in measured(chest).caution
    chest[:6][lungs[:6]] = -990
    row, laa950 = measured(chest), (chest[lungs] < -950).mean()
    assert Caution.AIR_LEFT_OUT in row.caution or row.laa950 == pytest.approx(laa950, abs=0.04)
