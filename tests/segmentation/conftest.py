from types import SimpleNamespace

import pytest
import torch

from covnet.data.phantom import draw_patient
from covnet.segmentation import UNet, UNetSpec


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def phantom():
    """A diseased chest in air: slices (N, 1, H, W) in [0, 1] and masks (N, H, W)."""
    patient = draw_patient(1, diseased=True, slices=6, size=128)
    return SimpleNamespace(
        slices=torch.as_tensor(patient.slices).view(6, 1, 128, 128) / 255,
        lungs=torch.as_tensor(patient.lungs).view(6, 128, 128).bool(),
        lesions=torch.as_tensor(patient.lesions).view(6, 128, 128).bool(),
    )


@pytest.fixture(scope="session")
def dice():
    return lambda a, b: float(2 * (a & b).sum() / (a.sum() + b.sum()))


@pytest.fixture(scope="session")
def ellipse():
    """Draws a bool mask (160, 160) from a centre and radii given as shares of the side."""
    y, x = torch.meshgrid(*[torch.linspace(0, 1, 160)] * 2, indexing="ij")
    return lambda cy, cx, ry, rx: ((y - cy) / ry) ** 2 + ((x - cx) / rx) ** 2 < 1


@pytest.fixture(scope="session")
def chest(ellipse):
    """Draws a slice (1, 1, 160, 160) and its lungs, whose size is scaled by `opening`."""

    def draw(opening=1.0):
        lungs = ellipse(0.45, 0.32, 0.2 * opening, 0.12 * opening)
        lungs |= ellipse(0.45, 0.68, 0.2 * opening, 0.12 * opening)
        image = torch.where(ellipse(0.45, 0.5, 0.3, 0.42) & ~lungs, 0.88, 0.22)
        return (image + 0.01 * torch.randn(160, 160))[None, None], lungs

    return draw


class GreyReader(UNet):
    """Marks by grey alone, so that the right masks are known: air is 0.05, lung 0.3, lesion 0.5."""

    def __init__(self):
        super().__init__(UNetSpec(depth=1, width=1))
        self.seen = []

    def forward(self, slices):
        assert not self.training
        self.seen.append(slices)
        return 200 * torch.cat([0.24 - (slices - 0.41).abs(), slices - 0.4], dim=1)


@pytest.fixture
def grey_reader():
    return GreyReader()


@pytest.fixture
def scan(ellipse):
    lungs = ellipse(0.4, 0.35, 0.15, 0.09) | ellipse(0.4, 0.62, 0.13, 0.09)
    lesions = ellipse(0.45, 0.35, 0.06, 0.05)
    image = 0.05 + 0.85 * ellipse(0.42, 0.5, 0.3, 0.4) - 0.6 * lungs + 0.2 * lesions
    slices = image[:130].repeat(6, 1, 1, 1)
    return slices, lungs[:130].repeat(6, 1, 1), lesions[:130].repeat(6, 1, 1)
