"""The descriptors that take a mask, against the IBSI, scikit-image, SciPy and NumPy."""

import nibabel
import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose
from scipy import stats
from skimage.feature import graycomatrix, graycoprops, local_binary_pattern
from torch.nn.functional import pad
from torch.testing import assert_close

from covnet import read_scan
from covnet.descriptors import GLCM, FirstOrder, Texture, first_order, glcm, lbp, texture
from covnet.imaging import read_mask
from tests.descriptors.images import noise, textures

OF_SKIMAGE = {
    "contrast": "cm_contrast",
    "dissimilarity": "cm_dissimilarity",
    "homogeneity": "cm_inv_diff_mom",
    "ASM": "cm_energy",
    "correlation": "cm_corr",
    "variance": "cm_joint_var",
}
WITH_MASK = [lbp, glcm, first_order, texture]


def disc(size=64):
    y, x = torch.meshgrid(*[torch.arange(size)] * 2, indexing="ij")
    return ((y - 0.45 * size).hypot(x - 0.55 * size) < 0.3 * size).float()[None, None]


@pytest.fixture(params=["generated", "real"])
def region(request):
    """An 8-bit image and a mask."""
    if request.param == "generated":
        return (textures(1) * 255).round() / 255, disc()
    root = request.getfixturevalue("real_data") / "lesions/test"
    file = min((root / "images").iterdir())
    (mask,) = (root / "lungs").glob(f"{file.stem}.*")
    return read_scan(file).slices, (read_mask(mask) > 0).float()[:, None]


def test_the_ibsis_phantom_gives_its_reference_values(real_data):
    image, mask = (
        torch.tensor(nibabel.load(real_data / f"ibsi/{name}.nii.gz").get_fdata().T)[:, None]
        for name in ("image", "mask")
    )
    # First-order features take all slices together, and grey levels from 0 to 1.
    flat, flat_mask = (torch.cat(list(each), 2)[None] for each in (image, mask))
    found = pd.Series(first_order((flat - 0.5) / 10, 10, mask=flat_mask)[0], FirstOrder.names)
    scaled = pd.Series(first_order(flat / 10, mask=flat_mask)[0], FirstOrder.names)
    powers = {"var": 2, "energy": 2, "skew": 0, "kurt": 0, "cov": 0, "qcod": 0}
    for name in found.filter(like="stat_").index:
        found[name] = scaled[name] * 10 ** powers.get(name.removeprefix("stat_"), 1)
    for suffix, merge in (("avg", False), ("comb", True)):
        values = glcm((image - 0.5) / 10, 10, mask=mask, merge=merge).mean(0)
        found = pd.concat([found, pd.Series(values, GLCM.names).add_suffix(f"_2D_{suffix}")])
    expected = pd.read_csv(real_data / "ibsi/reference.csv").set_index("feature")["value"]
    assert {name: float(f"{value:.3g}") for name, value in found.items()} == expected.to_dict()


def test_glcm_equals_scikit_image_inside_a_mask(region):
    x, mask = region
    levels = np.where(mask[0, 0] > 0, (x[0, 0] * 32).clamp(max=31).int(), 32)
    matrices = graycomatrix(levels, [1], np.arange(4) * np.pi / 4, 33, symmetric=True)[:32, :32]
    found = dict(zip(GLCM.names, glcm(x, mask=mask)[0].tolist(), strict=True))
    for theirs, ours in OF_SKIMAGE.items():
        assert found[ours] == pytest.approx(graycoprops(matrices, theirs).mean(), rel=1e-5)
    assert found["cm_joint_entr"] * np.log(2) == pytest.approx(
        graycoprops(matrices, "entropy").mean(), rel=1e-5
    )


def test_first_order_equals_numpy_and_scipy_inside_a_mask(region):
    x, mask = region
    values = x[mask > 0].double().numpy()
    p10, p25, median, p75, p90 = np.percentile(values, [10, 25, 50, 75, 90])
    expected = {
        **{"stat_mean": values.mean(), "stat_var": values.var(), "stat_median": median},
        **{"stat_skew": stats.skew(values), "stat_kurt": stats.kurtosis(values)},
        **{"stat_p10": p10, "stat_p90": p90, "stat_iqr": p75 - p25, "stat_range": np.ptp(values)},
        "stat_energy": values @ values,
        "ih_entropy": stats.entropy(np.histogram(values, 32, (0, 1))[0], base=2),
    }
    found = dict(zip(FirstOrder.names, first_order(x, mask=mask)[0].tolist(), strict=True))
    assert {name: found[name] for name in expected} == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(("method", "bins"), [("nri_uniform", 59), ("uniform", 10)])
def test_a_mask_weights_each_of_lbps_votes(method, bins, region):
    x, mask = region
    weights = mask * noise(*x.shape)
    codes = local_binary_pattern((x[0, 0] * 255).round().byte().numpy(), 8, 1, method)
    expected = np.bincount(codes.astype(int).ravel(), weights.flatten(), bins) / float(
        weights.sum()
    )
    assert_allclose(lbp(x, mask=weights, invariant=method == "uniform")[0], expected, atol=1e-3)


def test_the_invariant_lbp_ignores_a_quarter_turn():
    x = (textures(1) * 255).round() / 255
    turned = lbp(x.rot90(1, (2, 3)), mask=disc().rot90(1, (2, 3)), invariant=True)
    assert_close(turned, lbp(x, mask=disc(), invariant=True))


@pytest.mark.parametrize("describe", WITH_MASK)
def test_nothing_beyond_the_masks_border_counts_or_gets_a_gradient(describe):
    reach = 2 if describe is texture else 1  # its coarse pixels are means
    x, near = textures(1).requires_grad_(), torch.max_pool2d(disc(), 2 * reach + 1, 1, reach) > 0
    values = describe(x, mask=disc())
    assert torch.equal(values, describe(x.where(near, noise(1, 1, 64, 64)), mask=disc()))
    values.backward(torch.arange(values.shape[1]).cos()[None])
    assert (x.grad[near].any(), x.grad[~near].any()) == (True, False)


@pytest.mark.parametrize("describe", WITH_MASK)
def test_a_full_mask_is_none_and_an_empty_one_gives_zeros(describe):
    x = textures(2).requires_grad_()
    assert_close(describe(x, mask=torch.ones_like(x)), describe(x))
    values = describe(x, mask=torch.cat([0 * disc(), disc()]))
    assert (values[0].abs().max() < 1e-9, values[1].any()) == (True, True)
    values.sum().backward()
    assert x.grad.isfinite().all()
    with pytest.raises(ValueError, match="mask must have"):
        describe(x, mask=disc())


def test_texture_does_not_depend_on_where_the_region_lies():
    x, margins = textures(1), (30, 2, 5, 19)
    assert_close(texture(pad(x, margins), mask=pad(disc(), margins)), texture(x, mask=disc()))


def test_textures_histograms_equal_plain_ones():
    x = (textures(1) * 255).round() / 255
    found = pd.Series((texture(x, 64, 2)[0] + 1e-3) ** 2 - 1e-6, Texture(64, 2).names)
    whole = (x[0, 0] * 255).round().numpy()
    for side, image in ((64, whole), (32, whole.reshape(32, 2, 32, 2).sum((1, 3)))):
        codes = local_binary_pattern(image.astype(int), 8, 1, "uniform")[1:-1, 1:-1].astype(int)
        expected = np.bincount(codes.ravel(), minlength=10) / codes.size
        assert_allclose(found.filter(regex=rf"^{side}_lbp\d$"), expected, atol=2e-3)
    inner = x[0, 0, 1:-1, 1:-1].numpy()
    greys = np.histogram(np.sqrt(inner), 16, (0, 1))[0] / inner.size
    assert_allclose(found.filter(like="64_grey"), greys, atol=1e-5)
    levels = [found.filter(regex=rf"^64_lbp\d_level{level}$").sum() for level in range(8)]
    assert sum(levels[:4]) == pytest.approx(0.5, abs=0.02)
