"""What every descriptor promises."""

import subprocess
import sys
from functools import partial

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from covnet.descriptors import (
    DESCRIPTORS,
    chunks,
    daisy,
    first_order,
    glcm,
    histogram,
    hog,
    hu_moments,
    lbp,
    nhr,
    sfta,
    surf,
    texture,
)
from tests.descriptors.images import masked, noise, textures

LENGTHS = {"hu": 7, "hog": 8100, "lbp": 59, "daisy": 9800, "sfta": 21, "surf": 96, "nhr": 128}
LENGTHS |= {"glcm": 25, "first_order": 41, "texture": 858}
SHORT_GRAPHS = {"texture": {"size": 16, "scales": 1}, "surf": {"octaves": 1}}
SHORT_GRAPHS |= {"sfta": {"thresholds": 1}, "lbp": {"points": 5}}


@pytest.fixture(params=DESCRIPTORS)
def module(request):
    return DESCRIPTORS[request.param]()


def values_and_gradient(describe, x):
    x = x.clone().requires_grad_()
    values = describe(x)
    values.backward(torch.arange(values.shape[1], device=x.device).cos().expand_as(values))
    return values.detach(), x.grad


def assert_alike(actual, expected, tolerance=1e-5):
    for ours, theirs in zip(actual, expected, strict=True):
        assert_close(ours.cpu(), theirs, rtol=0, atol=tolerance * theirs.abs().max().item())


@pytest.mark.parametrize("name", LENGTHS)
def test_length_at_224_and_no_state(name):
    module = DESCRIPTORS[name]()
    assert module(textures(1, 224, 224)).shape == (1, LENGTHS[name])
    assert not module.state_dict()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
def test_results_are_at_least_float32(module, dtype):
    values, gradient = values_and_gradient(module, textures().to(dtype))
    assert values.dtype == (torch.float64 if dtype == torch.float64 else torch.float32)
    assert gradient.dtype == dtype


def test_values_are_the_same_with_and_without_a_gradient(module):
    x = textures()
    with torch.inference_mode():
        plain = module(x)
    values, gradient = values_and_gradient(module, x)
    assert torch.equal(values, plain)
    assert gradient.flatten(1).any(1).all()
    assert torch.equal(x, textures())


def test_repeatable_and_the_same_under_autocast(module, deterministic):
    expected = values_and_gradient(module, textures())
    with torch.autocast("cpu", torch.bfloat16):
        assert_alike(values_and_gradient(module, textures()), expected, tolerance=0)


def test_an_image_does_not_depend_on_its_batch_or_chunk(module, monkeypatch):
    x = torch.cat([textures(3), torch.zeros(1, 1, 64, 64), masked(noise(1, 1, 64, 64))])
    monkeypatch.setattr(chunks, "_PIXELS_PER_THREAD", 2 * 64 * 64 // torch.get_num_threads())
    together = values_and_gradient(module, x)
    for i in range(len(x)):
        assert_alike([part[[i]] for part in together], values_and_gradient(module, x[[i]]))


def test_memory_layout_does_not_matter(module):
    x = textures(2, 50, 64).mT
    assert torch.equal(module(x), module(x.contiguous()))


def test_finite_on_black_constant_and_masked_images(module):
    x = torch.zeros(7, 1, 64, 64)
    x[1], x[2], x[3], x[4, 0, 30, 20] = 1, 0.3, masked(textures(1)), 1
    x[5], x[6] = 1e-12 * textures(1), 1e-30 * textures(1)
    assert all(part.isfinite().all() for part in values_and_gradient(module, x))


@pytest.mark.parametrize(
    "describe",
    [
        hu_moments,
        partial(hu_moments, log=True),
        partial(hog, pixels_per_cell=7, smooth=True),
        partial(lbp, smooth=True),
        partial(daisy, radius=5, step=12),
        partial(sfta, smooth=True),
        partial(surf, points=4),
        partial(nhr, size=16),
        partial(glcm, levels=8, smooth=True),
        lambda x: first_order(x)[:, :4],
        partial(texture, size=32, smooth=True),
    ],
    ids=["hu", "log hu", "hog", "lbp", "daisy", "sfta", "surf", "nhr", "glcm", "first", "texture"],
)
def test_gradcheck(describe):
    x = 0.1 + 0.8 * textures(2, 44, 47).double() + 0.01 * noise(2, 1, 44, 47)
    assert describe(x).any()
    assert torch.autograd.gradcheck(
        describe, x.requires_grad_(), eps=1e-7, atol=1e-8, fast_mode=True
    )


@pytest.mark.parametrize("describe", [hog, lbp, sfta])
def test_the_gradient_is_that_of_the_smooth_form(describe):
    smooth = values_and_gradient(partial(describe, smooth=True), textures())
    assert_close(values_and_gradient(describe, textures())[1], smooth[1])


@pytest.mark.parametrize(
    "describe",
    [
        partial(hog, orientations=40, pixels_per_cell=(5, 9), cells_per_block=(3, 1)),
        partial(hog, orientations=1, pixels_per_cell=1, cells_per_block=2),
        lbp,
        partial(lbp, points=2),
        partial(lbp, points=5, radius=1.5),
        partial(lbp, points=24, radius=3),
        lambda x, **options: lbp(x, mask=masked(noise(*x.shape)), **options),
    ],
)
@pytest.mark.parametrize("contrast", [0.02, 1])
def test_the_closed_form_gradient_equals_autograd_in_float64(describe, contrast):
    x = contrast * torch.cat([masked(textures(1, 33, 46)), noise(1, 1, 33, 46).round()])
    expected = values_and_gradient(partial(describe, smooth=True), x.double())[1].float()
    assert_alike(values_and_gradient(describe, x)[1:], [expected], tolerance=1e-4)


@pytest.mark.parametrize("describe", [hu_moments, partial(hog, pixels_per_cell=4), lbp])
def test_a_gradient_can_be_differentiated_again(describe):
    def gradient(x):
        values = describe(x)
        weights = torch.arange(values.shape[1], dtype=x.dtype).cos().expand_as(values)
        return torch.autograd.grad(values, x, weights, create_graph=True)[0]

    x = (0.5 + 0.02 * noise(1, 1, 9, 10, dtype=torch.float64)).requires_grad_()
    assert torch.autograd.gradcheck(gradient, x, eps=1e-8, atol=1e-6, fast_mode=True)


@pytest.mark.parametrize("describe", [hog, lbp, sfta])
def test_following_the_gradient_brings_exact_values_nearer(describe):
    x, target = textures(1).requires_grad_(), describe(textures(1, seed=1, blur=3) ** 2)
    optimiser, losses = torch.optim.Adam([x], lr=0.005), []
    for _ in range(20):
        optimiser.zero_grad()
        loss = (describe(x) - target).square().sum()
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
    assert losses[-1] < 0.7 * losses[0]


@pytest.mark.parametrize("name", DESCRIPTORS)
def test_compiles_as_one_graph(name):
    module = DESCRIPTORS[name](**SHORT_GRAPHS.get(name, {}))
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager")
    # SURF's shapes depend on the data. In torch 2.7, `fullgraph` does not yet allow that by itself.
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=name == "surf"):
        found = values_and_gradient(compiled, textures())
    assert_alike(found, values_and_gradient(module, textures()))


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = set()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        self.calls.add((operation.overloadpacket.__name__, getattr(result, "dtype", None)))
        return result


def test_uses_nothing_that_tf32_changes_or_deterministic_cuda_refuses(module):
    with Recorder() as recorder:
        values_and_gradient(module, textures())
    refused = ("conv", "pool", "upsample", "grid_sampler", "reflection_pad", "histc", "median")
    assert recorder.calls
    for name, dtype in recorder.calls:
        assert not any(word in name for word in refused)
        assert dtype == torch.float64 or not name.endswith(("mm", "mv", "dot"))


def test_the_fixed_point_sums_of_a_gpu_give_the_same_results(module, monkeypatch):
    expected = values_and_gradient(module, textures())
    monkeypatch.setattr(histogram, "_adds_in_order", lambda device: False)
    assert_alike(values_and_gradient(module, textures()), expected, tolerance=2e-6)


def test_makes_its_tensors_on_the_device_of_the_images(module):
    x = textures()
    expected = values_and_gradient(module, x)
    with torch.device("meta"):
        actual = values_and_gradient(module, x)
    assert_alike(actual, expected, tolerance=0)


@pytest.mark.gpu
def test_cuda_equals_the_cpu_under_tf32_autocast_and_determinism(
    module, deterministic, monkeypatch
):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
    x = textures(3, 100, 120)
    with torch.autocast("cuda"):
        first, second = (values_and_gradient(module, x.cuda()) for _ in range(2))
    assert all(map(torch.equal, first, second))
    assert_alike(first, values_and_gradient(module, x), tolerance=1e-3)


def test_imports_without_the_training_stack():
    code = "import sys, covnet.descriptors; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"pytorch_lightning", "timm", "skimage", "cv2"} & set(loaded)
