import pytest
import torch
from torch.nn import functional

from covnet.imaging import resize


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.mark.parametrize("size", [(7, 9), (50, 64), (5, 70), (23, 8), (1, 2)])
def test_values_and_gradients_match_torch(size):
    x = torch.rand(2, 3, 23, 31, dtype=torch.float64, requires_grad=True)
    ours = resize(x, size)
    theirs = functional.interpolate(x, size, mode="bilinear", antialias=True)
    weights = torch.rand_like(theirs)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(y, x, weights)[0] for y in (ours, theirs)))


def test_has_second_derivatives():
    x = torch.rand(1, 1, 6, 5, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradgradcheck(lambda x: resize(x, (4, 7)) ** 2, x)


def test_the_same_size_returns_the_input():
    x = torch.rand(1, 1, 8, 9)
    assert resize(x, (8, 9)) is x


def test_autocast_changes_neither_values_nor_gradients():
    x = torch.rand(1, 1, 20, 20, requires_grad=True)
    results = []
    for enabled in (False, True):
        with torch.autocast("cpu", torch.bfloat16, enabled=enabled):
            y = resize(x, (9, 9))
            results.append((y, torch.autograd.grad(y.square().sum(), x)[0]))
    torch.testing.assert_close(*results, atol=0, rtol=0)
    assert resize(x.bfloat16(), (9, 9)).dtype == torch.float32


@pytest.mark.gpu
def test_cuda_gradients_are_deterministic_and_match_the_cpu():
    x = torch.rand(4, 1, 512, 400, requires_grad=True)

    def gradient(device):
        return torch.autograd.grad(resize(x.to(device), (224, 224)).square().sum(), x)[0]

    assert torch.equal(gradient("cuda"), gradient("cuda"))
    torch.testing.assert_close(gradient("cuda"), gradient("cpu"), atol=1e-3, rtol=0)
