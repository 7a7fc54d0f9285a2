import pytest
import torch

from tests.descriptors.images import masked, textures


@pytest.fixture(params=["whole", "masked", "oblong"])
def images(request):
    x = textures(2, *((61, 83) if request.param == "oblong" else (64, 64)))
    return masked(x) if request.param == "masked" else x


@pytest.fixture
def deterministic():
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(before)
