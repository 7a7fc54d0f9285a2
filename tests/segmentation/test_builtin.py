import numpy as np
import pytest
import skimage.data
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from covnet.data.phantom import draw_patient
from covnet.imaging import Canvas, lung_window, read_scan
from covnet.segmentation import (
    Masker,
    UNet,
    UNetSpec,
    builtin_masker,
    fuzzy_lungs,
    is_open,
    learned_lung_area,
    unsuitable,
)
from covnet.segmentation.inference.builtin import Survey
from covnet.segmentation.inference.views import describe, view_classifier
from covnet.segmentation.inference.weights_file import (
    BUILTIN_WEIGHTS,
    Weights,
    read_weights,
    write_weights,
)
from scripts.drawings import draw_head
from tests.runs import phantom_hu


@pytest.fixture(scope="module")
def masker():
    return builtin_masker()


def test_it_is_small_and_leaves_the_callers_state_alone():
    assert BUILTIN_WEIGHTS.stat().st_size < 5e6
    before = torch.get_rng_state()
    with torch.inference_mode():
        masker = builtin_masker()
    assert torch.equal(torch.get_rng_state(), before)
    assert not any(module.training for module in masker.modules())
    assert not any(tensor.is_inference() for tensor in masker.state_dict().values())


def test_it_finds_the_lungs_and_lesions_of_a_phantom(masker, phantom, dice):
    lungs, lesions = masker.segment(phantom.slices)
    assert dice(lungs, phantom.lungs) > 0.93
    assert dice(lesions, phantom.lesions) > 0.7


def test_a_slice_does_not_depend_on_its_batch_and_needs_only_tensors(masker, phantom):
    slices = phantom.slices[:3, :, 10:, :].contiguous()  # A trace keeps its input's strides.
    together = masker.probabilities(slices)
    torch.testing.assert_close(masker.probabilities(slices[1:2]), together[1:2], atol=1e-3, rtol=0)
    # A trace of blank slices would keep their frames, if those ever left the tensors.
    traced = make_fx(lambda x: masker.probabilities(x))(torch.zeros_like(slices))
    with torch.no_grad():
        torch.testing.assert_close(traced(slices), together, atol=1e-3, rtol=0)


def test_probabilities_are_float32_under_autocast(masker, phantom):
    with torch.autocast("cpu", torch.bfloat16):
        maps = masker.probabilities(phantom.slices[:1])
    assert maps.dtype == torch.float32
    assert (maps - masker.probabilities(phantom.slices[:1])).abs().mean() < 0.01


@pytest.mark.gpu
def test_a_gpu_gives_the_same_masks(masker, phantom, dice):
    on_gpu = builtin_masker().cuda()
    assert on_gpu.probabilities(phantom.slices).is_cuda
    assert dice(on_gpu.segment(phantom.slices)[0], masker.segment(phantom.slices)[0]) > 0.99


@pytest.mark.parametrize("size", [48, 64, 128])
@pytest.mark.parametrize("diseased", [False, True])
def test_phantoms_are_chests_with_open_lungs(size, diseased):
    for seed in range(3):
        patient = draw_patient(seed, diseased=diseased, slices=4, size=size)
        slices = torch.tensor(patient.slices)[:, None] / 255
        assert [unsuitable(one) for one in slices.split(1)] == [None] * 4
        assert is_open(learned_lung_area(slices))[1:3].all()
    hu = torch.tensor(phantom_hu(0, diseased=diseased, slices=8, size=size))
    assert unsuitable(lung_window(hu)[:, None]) is None


def test_slices_without_air_are_open_only_where_they_join_aerated_lung(phantom):
    white = phantom.slices.masked_fill(phantom.lungs[:, None], 0.85)
    joined = torch.cat([phantom.slices[:3], white[3:]])
    assert is_open(learned_lung_area(joined))[2:5].all()
    apart = torch.cat([phantom.slices[:3], torch.zeros_like(white[:1]), white[3:]])
    assert not is_open(learned_lung_area(apart))[3:].any()


def test_a_survey_gives_both_answers_from_one_pass_over_each_slice(phantom, monkeypatch):
    slices, counts = phantom.slices.repeat(3, 1, 1, 1), []
    areas = learned_lung_area(slices)

    def counted(unet, batch):
        counts.append(len(batch))
        return describe(unet, batch)

    monkeypatch.setattr("covnet.segmentation.inference.builtin.describe", counted)
    survey = Survey(slices, BUILTIN_WEIGHTS)
    assert survey.unsuitable(None) is None
    torch.testing.assert_close(survey.lung_areas(), areas)
    assert sum(counts) == len(slices)


def test_other_images_are_refused_with_a_reason(phantom):
    assert "blank" in unsuitable(torch.full((1, 1, 64, 64), 0.5))
    assert "blank" in unsuitable(torch.zeros(0, 1, 64, 64))
    assert "chest CT" in unsuitable(torch.rand(3, 1, 64, 64))
    assert "chest CT" in unsuitable(torch.tensor(skimage.data.coins())[None, None] / 255)
    assert unsuitable(torch.tensor(draw_head(np.random.default_rng(0), 128))[None, None])
    assert unsuitable(((phantom.slices * 1500 - 1350 + 160) / 400).clamp(0, 1))
    assert learned_lung_area(torch.zeros(0, 1, 8, 8)).shape == (0,)


def test_a_real_series_keeps_its_consolidated_slices_and_has_no_stray_marks(real_data, masker):
    scan = read_scan(real_data / "dicom")
    lungs, _ = masker.segment(scan.slices)
    assert not lungs[23:, 175:250, 110:390].any()  # The stomach and the bowel.
    assert not lungs[27:, :275].any()
    assert not lungs[:, 440:].any()  # The table.

    painted = lung_window(scan.hu.masked_fill(fuzzy_lungs(scan.slices), 0))
    painted[:15] = scan.slices[:15]
    assert is_open(learned_lung_area(painted))[15:21].all()
    assert unsuitable(painted) is None

    assert "coronal" in unsuitable(scan.slices[:, :, 250:300:10].transpose(0, 2))
    assert "window" in unsuitable(((scan.hu + 160) / 400).clamp(0, 1))
    assert "no lungs" in unsuitable(scan.slices[[29] * 8])


def test_written_weights_come_back_within_their_rounding(tmp_path):
    unet = UNet(UNetSpec(depth=2, width=4)).eval()
    views = view_classifier(5).eval()
    write_weights(Weights(Masker(unet, Canvas(48), 32), views), tmp_path / "weights.ckpt")
    read = read_weights(tmp_path / "weights.ckpt")
    assert (read.masker.canvas, read.masker.scout) == (Canvas(48), 32)
    for name, tensor in read.masker.unet.state_dict().items():
        original = unet.state_dict()[name]
        assert (tensor - original).abs().max() <= original.abs().max() / 250
    torch.testing.assert_close(read.views.state_dict(), views.state_dict())
