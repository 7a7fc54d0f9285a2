import pytest
import torch

from tests.descriptors import real_slices
from tests.descriptors.real_slices import KINDS, PAIRS
from tests.descriptors.repeatability import quarter_turn


@pytest.mark.parametrize(
    ("name", "kind"),
    [(name, kind) for name in PAIRS for kind in KINDS if real_slices.applies(name, kind)],
)
def test_agrees_with_its_reference(real_data, name, kind):
    slices = real_slices.read(real_data, kind, 6)
    assert real_slices.largest_difference(name, slices) <= PAIRS[name][-1]


@pytest.mark.parametrize("kind", KINDS)
def test_surf_points_repeat_after_a_quarter_turn(real_data, kind):
    assert torch.cat([quarter_turn(x) for x in real_slices.read(real_data, kind, 6)]).mean() >= 0.7
