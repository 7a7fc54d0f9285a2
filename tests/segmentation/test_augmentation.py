from contextlib import nullcontext

import pytest
import torch

from covnet.segmentation import MaskAugmentation


def test_masks_move_with_their_slices(ellipse, dice):
    lungs = ellipse(0.4, 0.35, 0.25, 0.15)
    lesions = ellipse(0.3, 0.35, 0.1, 0.08)
    image = 0.9 - 0.8 * lungs + 0.4 * lesions
    masks = torch.stack([lungs, lesions]).float().expand(8, -1, -1, -1)
    augment = MaskAugmentation(zoom=(1.0, 1.2), dome=0, paint=0, window=0, noise=0, blur=0)
    slices, moved = augment(image.expand(8, 1, -1, -1), masks)

    torch.testing.assert_close(
        (0.9 - 0.8 * moved[:, 0] + 0.4 * moved[:, 1])[:, 30:-30, 30:-30],
        slices[:, 0, 30:-30, 30:-30],
    )
    assert all(dice(moved[i, 0] > 0.5, moved[i + 1, 0] > 0.5) < 0.95 for i in range(7))


def test_room_left_by_a_zoom_is_chest_wall_and_air_without_masks(chest):
    image = chest()[0][..., 35:110, 28:103].expand(4, -1, -1, -1)
    augment = MaskAugmentation(zoom=(0.4, 0.4), dome=0, paint=0, window=0, noise=0, blur=0)
    slices, masks = augment(image, torch.ones(4, 2, 75, 75))
    assert 0.1 < masks.mean() < 0.2
    outside = slices[masks[:, :1] == 0]
    assert (outside > 0.75).float().mean() > 0.05
    assert (outside < 0.3).float().mean() > 0.05


def test_a_dome_is_tissue_and_takes_the_masks_away():
    image = torch.full((8, 1, 64, 64), 0.2)
    image[..., :16, :] = 0.9
    masks = (image < 0.5).float().expand(-1, 2, -1, -1)
    results = []
    for dome in (0, 1):
        torch.manual_seed(0)
        results.append(
            MaskAugmentation(dome=dome, paint=0, window=0, noise=0, blur=0)(image, masks)
        )
    (_, before), (slices, after) = results
    covered = (before == 1) & (after == 0)
    assert covered.flatten(2).any(2).all()
    assert slices.expand_as(covered)[covered].min() > 0.5


def test_follows_the_global_seed_and_keeps_its_input():
    slices, masks = torch.rand(4, 1, 32, 32), torch.rand(4, 2, 32, 32).round()
    copies = slices.clone(), masks.clone()
    results = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        results.append(torch.cat(MaskAugmentation()(slices, masks), 1))
    assert torch.equal(results[0], results[1])
    assert not torch.equal(results[0], results[2])
    assert 0 <= results[0].min() <= results[0].max() <= 1
    torch.testing.assert_close((slices, masks), copies, atol=0, rtol=0)


def test_does_nothing_in_eval_mode():
    batch = torch.rand(1, 1, 8, 8), torch.ones(1, 2, 8, 8)
    torch.testing.assert_close(MaskAugmentation().eval()(*batch), batch)


def test_a_close_up_is_filled_by_its_lungs_at_the_size_asked_for(chest):
    image, lungs = chest()
    batch = image.expand(8, -1, -1, -1), lungs.float().expand(8, 2, -1, -1)
    shares = []
    for close_up in (0, 1):
        augment = MaskAugmentation(size=48, close_up=close_up, zoom=(1, 1), dome=0)
        slices, masks = augment(*batch)
        assert slices.shape == (8, 1, 48, 48)
        shares.append(masks[:, 0].mean())
    assert shares[1] > 2.5 * shares[0]


def test_blank_slices_stay_finite():
    for grey in (0.0, 1.0):
        results = MaskAugmentation()(torch.full((4, 1, 16, 16), grey), torch.zeros(4, 2, 16, 16))
        assert torch.cat(results, 1).isfinite().all()


def test_never_reads_a_value_on_the_host(monkeypatch):
    # Tensors on the meta device have no values, so whatever would make a GPU wait raises here.
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())  # It refuses meta.
    batch = torch.rand(2, 1, 32, 32, device="meta"), torch.rand(2, 2, 32, 32, device="meta")
    assert MaskAugmentation()(*batch)[0].shape == (2, 1, 32, 32)


def test_framing_alone_keeps_the_grey_levels_of_lungs_and_lesions(phantom):
    masks = torch.stack([phantom.lungs, phantom.lesions], 1).float()
    slices, moved = MaskAugmentation.framing_only()(phantom.slices, masks)
    for before, after in zip(masks.unbind(1), moved.unbind(1), strict=True):
        expected = float(phantom.slices[:, 0][before > 0.99].median())
        assert float(slices[:, 0][after > 0.99].median()) == pytest.approx(expected, abs=0.02)
