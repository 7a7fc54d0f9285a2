"""`covnet radiomics` against NumPy, SciPy, scikit-image and the IBSI, and `covnet features`."""

import shutil

import nibabel
import numpy as np
import pandas as pd
import pytest
from PIL import Image
from scipy import ndimage, stats
from skimage.feature import graycomatrix, graycoprops

import covnet
from covnet import CovnetError
from covnet.cli import main
from covnet.data.phantom import draw_patient
from covnet.descriptors import GLCM, FirstOrder
from covnet.imaging import read_mask
from tests.runs import TINY, own_data
from tests.scans import SPACING, chest_hu, write_dicom, write_nifti

SHAPE = (6, 32, 40)


def nodule(seed=0, mean=40):
    """A scan with a textured nodule, and its labels: 1 for the nodule, 2 for some lung."""
    rng, hu, labels = np.random.default_rng(seed), chest_hu(SHAPE, seed), np.zeros(SHAPE, np.uint8)
    labels[1:4, 10:20, 6:15] = rng.random((3, 10, 9)) < 0.9
    labels[4, 12:18, 25:30] = 2
    grain = ndimage.gaussian_filter(rng.normal(size=SHAPE), (0, 1, 1))
    return np.where(labels == 1, mean + 300 * grain, hu).round().astype(np.int16), labels


def write(folder, hu, mask, name="scan"):
    write_nifti(folder / f"{name}_lesions.nii.gz", mask)
    return write_nifti(folder / f"{name}.nii.gz", hu)


def measure(path, **options):
    result = covnet.radiomics(path, region="lesions", **options)
    assert not result.failures
    (row,) = result.scans.to_dict("records")
    return row


def reference(hu, mask, low, width=25):
    values = hu[mask].astype(float)
    bins = np.where(mask, (hu - low) // width + 1, 0).astype(int)
    angles, levels = np.arange(4) * np.pi / 4, bins.max() + 1
    matrix = sum(graycomatrix(plane, [1], angles, levels, symmetric=True) for plane in bins)
    matrix = matrix.sum(3, keepdims=True)
    matrix[0], matrix[:, 0] = 0, 0
    tags = {"contrast": "contrast", "correlation": "corr", "mean": "joint_avg", "ASM": "energy"}
    return {
        **{"voxels": len(values), "stat_mean": values.mean(), "stat_var": values.var()},
        **{"stat_min": values.min(), "stat_max": values.max(), "stat_skew": stats.skew(values)},
        **{"stat_p90": np.percentile(values, 90), "stat_energy": values @ values},
        "ih_mean": bins[mask].mean(),
        "ih_entropy": stats.entropy(np.bincount(bins[mask]), base=2),
        **{f"cm_{tag}": graycoprops(matrix, name).item() for name, tag in tags.items()},
    }


def assert_has(row, expected):
    assert {name: row[name] for name in expected} == pytest.approx(expected, rel=1e-9)


@pytest.mark.parametrize("mean", [-900, 40, 600])
def test_values_are_those_of_the_voxels_in_hu(mean, tmp_path):
    hu, labels = nodule(mean=mean)
    row = measure(write(tmp_path, hu.clip(-1024), labels), label=1)
    assert_has(row, reference(hu.clip(-1024), labels == 1, low=-1025))
    assert row["volume_ml"] == pytest.approx(row["voxels"] * np.prod(SPACING) / 1000)
    assert (row["mask_source"], row["caution"]) == ("given", "")


def test_a_dicom_series_and_a_mask_up_to_the_edge_of_the_slice(tmp_path):
    hu, mask = nodule()[0], np.random.default_rng(1).random(SHAPE) < 0.8
    write_dicom(tmp_path / "scan", hu)
    write_nifti(tmp_path / "scan_lesions.nii.gz", mask)
    assert_has(measure(tmp_path), reference(hu, mask, low=-1025))


def test_fractions_of_hu_and_noise_below_air_count_but_padding_does_not(tmp_path):
    hu, labels = nodule(mean=-950)
    hu = hu.astype(np.float32) + 0.25
    hu[:, 10] = -3024
    values = hu[(labels > 0) & (hu > -3024)].astype(float)
    assert values.min() < -1030
    expected = {"voxels": len(values), "stat_min": values.min(), "stat_mean": values.mean()}
    assert_has(measure(write(tmp_path, hu, labels)), expected)


def test_the_range_leaves_voxels_out_and_starts_the_bins(tmp_path):
    hu, labels = nodule()
    row = measure(write(tmp_path, hu, labels), range=(-33, 100), bin_width=7)
    assert_has(row, reference(hu, (labels > 0) & (hu >= -33) & (hu <= 100), low=-33, width=7))


@pytest.mark.parametrize("spacing", [0.537, 1.313])
def test_spacing_resamples_about_the_centre(spacing, tmp_path):
    hu, labels = nodule()
    axes = [np.arange(SHAPE[0])]
    for size, side in zip(SHAPE[1:], SPACING[1:], strict=True):
        count = int(np.ceil(size * side / spacing))
        axes.append((np.arange(count) - (count - 1) / 2) * spacing / side + (size - 1) / 2)
    grid = np.meshgrid(*axes, indexing="ij")
    new_hu, new_mask = (
        ndimage.map_coordinates(array.astype(float), grid, order=1, mode="nearest")
        for array in (hu, labels == 1)
    )
    row = measure(write(tmp_path, hu, labels), label=1, spacing=spacing)
    assert_has(row, reference(new_hu.round(), new_mask >= 0.5, low=-1025))
    assert row["volume_ml"] == pytest.approx(row["voxels"] * SPACING[0] * spacing**2 / 1000)


def test_the_ibsis_phantom_gives_its_reference_values(real_data, tmp_path):
    shutil.copy(real_data / "ibsi/image.nii.gz", tmp_path / "phantom.nii.gz")
    mask = nibabel.load(real_data / "ibsi/mask.nii.gz")
    by_slice = (mask.get_fdata() * [1, 2, 3, 4]).astype(np.uint8)
    nibabel.Nifti1Image(by_slice, mask.affine).to_filename(tmp_path / "phantom_lesions.nii.gz")
    whole, *slices = (
        measure(tmp_path, range=(1, 6), bin_width=1, label=n) for n in (None, 1, 2, 3, 4)
    )
    # The IBSI's "2D, slice-merged" values are the means over the slices.
    means = pd.DataFrame(slices)[list(GLCM.names)].mean().add_suffix("_2D_comb")
    values = {name: whole[name] for name in FirstOrder.names} | means.to_dict()
    expected = pd.read_csv(real_data / "ibsi/reference.csv").set_index("feature")["value"]
    assert {n: float(f"{v:.3g}") for n, v in values.items()} == expected[list(values)].to_dict()
    assert (whole["voxels"], whole["volume_ml"]) == (74, pytest.approx(0.592))


def test_what_is_not_defined_is_empty(tmp_path):
    hu, empty = nodule()[0], np.zeros(SHAPE, bool)
    row = measure(write(tmp_path, hu, empty, "empty"))
    assert (row["voxels"], row["volume_ml"]) == (0, 0)
    assert np.isnan([row[name] for name in FirstOrder.names + GLCM.names]).all()
    assert "no voxels" in row["caution"]

    apart = empty.copy()
    apart[2, 15, 5:15:2], hu[2, 15, 5:15:2] = True, [-100, -100, 50, 50, 100]
    row = measure(write(tmp_path, hu, apart, "apart"), range=(-100, 100), bin_width=50)
    assert np.isnan([row[name] for name in ("stat_cov", *GLCM.names)]).all()
    assert (row["stat_mean"], row["ih_mode"]) == (0, 4)  # bins 1 and 4 tie, and the mean is 3


def test_the_output_is_a_label_table_for_a_branch_over_columns(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = []
    for n in range(16):
        phantom = draw_patient(n, diseased=True, slices=1, size=64)
        hu = (phantom.slices / 255 * 1500 - 1250).clip(-1024).astype(np.int16)
        write_nifti(tmp_path / f"scans/{n}.nii.gz", hu.repeat(2, 0), spacing=(5, 5, 5))
        write_nifti(
            tmp_path / f"scans/{n}_lungs.nii.gz", phantom.lungs.repeat(2, 0), spacing=(5, 5, 5)
        )
        label = ("normal", "covid")[n % 2]
        rows.append(
            {"File": f"{n}.nii.gz", "Subject": f"{n:03}", "Class": label, "Volume (ml)": "=1"}
        )
    pd.DataFrame(rows).to_csv("scans/labels.csv", index=False)
    assert main(["radiomics", "scans/labels.csv", "--range", "-1000", "0", "--out=out/r.csv"]) == 0
    table = pd.read_csv("out/r.csv", dtype=str)
    assert list(table)[:4] == ["path", "Subject", "Class", "input_Volume (ml)"]
    assert table.iloc[7, :4].tolist() == ["../scans/7.nii.gz", "007", "covid", "'=1"]
    branches = {"hu": None, "radiomics": {"columns": ["stat_*", "cm_*"]}}
    model = {"backbone": None, "branches": branches, "head": {"kind": "logistic"}}
    data = own_data(tmp_path / "scans", labels=str(tmp_path / "out/r.csv"))
    run = covnet.train(TINY, data, {"model": model, "run_dir": str(tmp_path / "run")})
    assert "cm_contrast" in covnet.load(run).network.clinical["radiomics"].columns


def test_without_a_mask_it_measures_what_segment_marks(tmp_path):
    phantom = draw_patient(3, diseased=True, slices=4, size=128)
    hu = (phantom.slices / 255 * 1500 - 1250).clip(-1024).astype(np.int16)
    path = write_nifti(tmp_path / "in/scan.nii.gz", hu, spacing=(40, 2.5, 2.5))
    covnet.segment("builtin", path, out=tmp_path / "masks")
    mask = read_mask(tmp_path / "masks/scan_lungs.nii.gz").numpy() > 0
    (row,) = covnet.radiomics(path).scans.to_dict("records")
    assert_has(row, reference(hu, mask, low=-1025))
    assert row["mask_source"] == "builtin"


def test_each_scan_without_an_answer_gets_its_cause(tmp_path):
    hu, labels = nodule()
    write(tmp_path, hu, labels, "good")
    write_nifti(tmp_path / "unmasked.nii.gz", hu)
    write(tmp_path, np.where(labels == 1, 20000, hu).astype(np.int16), labels, "metal")
    Image.fromarray(draw_patient(0, diseased=True, slices=1).slices[0]).save(tmp_path / "grey.png")
    result = covnet.radiomics(tmp_path, region="lesions", label=1, bin_width=2)
    assert result.scans["path"].tolist() == [str(tmp_path / "good.nii.gz")]
    causes = ["not Hounsfield units", "larger --bin_width", "no mask to take --label"]
    assert [c in text for c, text in zip(causes, result.failures, strict=True)] == [True] * 3


@pytest.mark.parametrize(
    "options",
    [{"region": "liver"}, {"label": 0}, {"range": (5, 5)}, {"bin_width": 0}, {"spacing": np.nan}],
)
def test_a_wrong_option_is_named(options, tmp_path):
    with pytest.raises(CovnetError, match=next(iter(options))):
        covnet.radiomics(tmp_path, **options)


def test_features_leaves_the_cells_of_a_missing_region_empty(tmp_path):
    phantom = draw_patient(3, diseased=True, slices=3, size=96)
    mask = np.zeros((3, 96, 96), bool)
    mask[1, 40, 30], mask[2, 40:50, 25:35] = True, True
    hu = (phantom.slices / 255 * 1500 - 1250).clip(-1024).astype(np.int16)
    inside = {"region": "lesions", "mask": "given"}
    branches = {"first_order": inside, "glcm": inside, "hu": inside, "lbp": {}}
    recipe = {"model": {"backbone": None, "branches": branches}, "data.canvas.size": 96}
    table = covnet.features(None, write(tmp_path, hu, mask), configs=[recipe]).slices
    empty = {key: table.filter(regex=f"^{key}_").isna().mean(axis=1).tolist() for key in branches}
    assert empty == {"first_order": [1, 0, 0], "glcm": [1, 1, 0], "hu": [1, 0, 0], "lbp": [0, 0, 0]}
    assert {"first_order_canvas_mean", "glcm_canvas_contrast"} <= set(table)
    assert not any(name.endswith(FirstOrder.names + GLCM.names) for name in table)
