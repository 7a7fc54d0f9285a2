import pytest
import torch
import torch.nn.functional as F

from covnet.segmentation.training import painting


@pytest.fixture
def healthy(ellipse):
    """Densities, masks and the grid of 16 copies of a chest with air behind it."""
    lungs = ellipse(0.4, 0.25, 0.3, 0.14) | ellipse(0.4, 0.75, 0.3, 0.14)
    densities = ellipse(0.4, 0.5, 0.4, 0.49).float() - 0.85 * lungs
    masks = torch.stack([lungs, torch.zeros_like(lungs)]).float().repeat(16, 1, 1, 1)
    grid = F.affine_grid(torch.eye(2, 3).expand(16, 2, 3), masks.shape, align_corners=False)
    return densities.repeat(16, 1, 1, 1), masks, grid


@pytest.mark.parametrize(("kind", "least"), [("patches", 0.05), ("consolidation", 0.5)])
def test_painted_disease_is_marked_where_it_shows(healthy, kind, least):
    slices, masks, _ = healthy
    arguments = healthy if kind == "consolidation" else (slices, masks)
    painted, marked = getattr(painting, f"paint_{kind}")(*arguments, share=1)
    lungs, lesions = (marked > 0.5).unbind(1)
    assert torch.equal(marked[:, 0], masks[:, 0])
    assert not (lesions & ~lungs).any()
    rise = (painted - slices)[:, 0]
    assert rise[lesions].quantile(0.05) > least
    assert rise[lungs & ~lesions].mean() < 0.03


def test_haze_stays_in_the_lungs_and_grows_towards_the_back(healthy):
    slices, masks, _ = healthy
    rise = painting.paint_haze(*healthy, share=1) - slices
    assert not rise[masks[:, :1] == 0].any()
    assert rise[..., 95:105, 38:42].mean() > rise[..., 25:35, 38:42].mean() > 0


@pytest.mark.parametrize(("kind", "density"), [("gas", 1), ("table", 0)])
def test_gas_goes_into_tissue_and_a_table_into_air(healthy, kind, density):
    slices = healthy[0]
    paint = getattr(painting, f"paint_{kind}")
    assert slices[(paint(*healthy, share=1) - slices).abs() > 0.1].unique().tolist() == [density]
    assert torch.equal(paint(*healthy, share=0), slices)
