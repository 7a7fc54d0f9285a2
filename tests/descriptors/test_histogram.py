"""The fixed-point sums that a GPU and compiled code use, run here on the CPU."""

import math

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from covnet.descriptors import DESCRIPTORS
from covnet.descriptors import histogram as module
from covnet.descriptors.histogram import histogram
from tests.descriptors.images import noise, textures

INDEX = (noise(2, 5000) ** 3 * 7).long()


@pytest.fixture(autouse=True)
def fixed_point(monkeypatch):
    monkeypatch.setattr(module, "_adds_in_order", lambda device: False)


@pytest.mark.parametrize("size", [1e-200, 1, 1e200])
def test_sums_of_any_size_and_sign_are_right_in_any_order(size):
    weights = size * (noise(2, 5000, seed=1, dtype=torch.float64) - 0.3)
    weights[1] *= 1e-30
    sums = histogram(INDEX, 8, weights)
    for index, row, actual in zip(INDEX, weights, sums, strict=True):
        expected = [math.fsum(row[index == number].tolist()) for number in range(8)]
        assert actual.tolist() == pytest.approx(expected, rel=1e-13, abs=0)
    assert torch.equal(histogram(INDEX.flip(1), 8, weights.flip(1)), sums)


def test_whole_weights_give_whole_counts_and_nan_is_not_hidden():
    weights = torch.stack([(noise(5000) > 0.5).double(), torch.zeros(5000)])
    expected = [INDEX[0, weights[0] > 0].bincount(minlength=8).tolist(), [0] * 8]
    assert histogram(INDEX, 8, weights).tolist() == expected
    weights[1, 0] = math.nan
    assert histogram(INDEX, 8, weights).isnan().any(1).tolist() == [False, True]


def test_it_can_be_differentiated_twice():
    weights = noise(2, 20, dtype=torch.float64).requires_grad_()
    assert torch.autograd.gradgradcheck(lambda w: histogram(INDEX[:, :20], 8, w) ** 2, weights)


class Operations(TorchDispatchMode):
    """Counts the scatters, and those of them that deterministic CUDA may do by sorting."""

    scatters = sorts = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        name = operation.overloadpacket.__name__
        is_scatter = name.startswith(("scatter", "index_add", "index_put"))
        self.scatters += is_scatter
        self.sorts += is_scatter and torch.are_deterministic_algorithms_enabled()
        return operation(*args, **(kwargs or {}))


@pytest.mark.parametrize("name", sorted(DESCRIPTORS.keys() - {"hu", "nhr", "surf"}))
def test_no_descriptor_sorts_in_deterministic_mode(name, deterministic):
    with Operations() as operations:
        DESCRIPTORS[name]()(textures(1))
    assert operations.scatters > 0
    assert operations.sorts == 0
    assert torch.are_deterministic_algorithms_enabled()
