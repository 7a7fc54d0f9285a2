"""Branches that work with masks."""

import numpy as np
import pytest
import torch
from PIL import Image

import covnet
from covnet import CovnetError
from covnet.data.augmentation import Augmentation
from covnet.data.phantom import draw_patient
from covnet.imaging import Canvas, resize
from covnet.models import BranchSpec, FusionNetwork, NetworkSpec, WindowSpec
from covnet.models.lesion_map import LesionMap
from covnet.models.masks import MaskFinder, as_lesion_score
from covnet.models.pooling import pool_lesions
from covnet.models.regions import crop_to_box
from covnet.segmentation import fuzzy_lungs, lung_box
from tests.runs import QUICKEST, TINY, own_data

PHANTOM = draw_patient(5, diseased=True, slices=4, size=96)
SLICES = torch.from_numpy(PHANTOM.slices[:, None] / 255).float()
LUNGS, LESIONS = (torch.from_numpy(m[:, None]).float() for m in (PHANTOM.lungs, PHANTOM.lesions))
FROZEN = {"name": "test_resnet", "pretrained": False, "frozen": True}


def network_of(window=None, **branches):
    torch.manual_seed(0)
    return FusionNetwork(NetworkSpec(["a", "b"], branches, Canvas(96), window=window)).eval()


@pytest.mark.parametrize(("region", "window"), [("lungs", None), ("slice", WindowSpec(0.1, 0.05))])
def test_lung_pooling_finds_the_lungs_in_the_plain_slice(region, window):
    settings = {"pooling": "stages", "stages": [1], "lung_pooling": True, "mask": "fuzzy"}
    network = network_of(window, net=BranchSpec(**FROZEN, **settings, region=region))
    seen = []
    network.branches["net"].taps[0].register_forward_hook(lambda *call: seen.append(call[2]))
    inside = network.extract(SLICES, ["net"])["net"].chunk(4, 1)[2]
    share = resize(fuzzy_lungs(SLICES).float(), (24, 24))
    torch.testing.assert_close(inside, (seen[0] * share).sum((2, 3)) / share.sum((2, 3)))


def test_the_box_is_cropped_as_by_indexing():
    lungs = torch.cat([LUNGS[:3] > 0, torch.zeros(1, 1, 96, 96, dtype=torch.bool)])
    boxes = zip(SLICES.split(1), map(lung_box, lungs), strict=True)
    expected = torch.cat([resize(one[..., rows, cols], (96, 96)) for one, (rows, cols) in boxes])
    torch.testing.assert_close(crop_to_box(SLICES, lungs), expected, atol=2e-5, rtol=0)


def test_lesion_pooling_is_the_mean_over_the_lesions():
    maps = torch.randn(4, 5, 96, 96, generator=torch.manual_seed(0))
    weights = np.where(LESIONS, 1, np.exp(-5)).repeat(5, 1)  # the root of the least lesion_score
    expected = torch.tensor(np.average(maps, (2, 3), weights)).float()
    torch.testing.assert_close(
        pool_lesions([maps], as_lesion_score(LESIONS)), expected, atol=1e-4, rtol=0
    )


def test_the_lesion_map_measures_the_share_and_ignores_mirroring():
    features = LesionMap()(LUNGS, as_lesion_score(LESIONS))
    share = LESIONS.sum((1, 2, 3)) / LUNGS.sum((1, 2, 3))
    amount = features[:, LesionMap.names.index("amount")].exp()
    torch.testing.assert_close(amount, share, rtol=0.03, atol=0)
    mirrored = LesionMap()(LUNGS.flip(3), as_lesion_score(LESIONS).flip(3))
    torch.testing.assert_close(mirrored, features, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("name", ["test_vit", "small_cnn", "shufflenet"])
def test_any_backbone_is_pooled_by_the_lesion_map(name):
    spec = BranchSpec(name, pretrained=False, frozen=True, pooling="lesions", mask="given")
    network = network_of(net=spec)
    first, second = (
        network.extract(SLICES, ["net"], network.masks(SLICES, {"lesions": lesions}))["net"]
        for lesions in (LESIONS, LESIONS.flip(3))
    )
    assert first.isfinite().all()
    assert not torch.allclose(first, second)


def test_a_backbone_runs_once_for_all_its_branches(tmp_path):
    specs = {
        "a": BranchSpec(**FROZEN, pooling="stages", stages=[1, -1]),
        "b": BranchSpec(**FROZEN, pooling="lesions", stages=[2]),
        "c": BranchSpec(**FROZEN, pooling="avg"),
    }
    network, passes = network_of(**specs), []
    for extractor in {branch.extractor for branch in network.branches.values()}:
        extractor.register_forward_hook(lambda *_: passes.append(1))
    together = network.extract(SLICES, list(specs))
    assert len(passes) == 1
    for key, spec in specs.items():
        torch.testing.assert_close(
            together[key], network_of(one=spec).extract(SLICES, ["one"])["one"]
        )
    covnet.save(network, tmp_path / "shared.ckpt")
    torch.testing.assert_close(covnet.load(tmp_path / "shared.ckpt")(SLICES), network(SLICES))


@pytest.mark.parametrize("seed", range(12))
def test_masks_move_with_their_slices(seed):
    torch.manual_seed(seed)
    settings = {"rotation": 40, "shift": 0.1, "perspective": 0.3, "auto": seed > 1}
    augment = Augmentation(**settings, brightness=0, contrast=0).build()
    slices, masks = augment(0.2 + 0.2 * LUNGS, LUNGS)
    assert (masks.mean((1, 2, 3)) > 0.3 * LUNGS.mean((1, 2, 3))).all()
    assert not torch.allclose(masks, LUNGS)
    for one, mask in zip(slices, masks, strict=True):
        # AutoAugment may invert or solarise the slice, but the lungs keep their own grey level.
        inside, outside = one[mask > 0.9], one[mask < 0.1]
        assert abs(inside.median() - outside.median()) > 0.05
        assert ((inside - outside.median()).abs() > 0.02).float().mean() > 0.9


def test_masks_are_found_once_for_each_slice(empty_cache, tmp_path, monkeypatch):
    found, find = [], MaskFinder.__call__

    def counting(self, slices, given):
        found.append(len(slices))
        return find(self, slices, given)

    monkeypatch.setattr(MaskFinder, "__call__", counting)
    for name in "ab":
        covnet.train(TINY, {"model.backbone.region": "lung_box", "run_dir": str(tmp_path / name)})
    assert sum(found) == 45


def test_a_users_own_masks_are_a_region(tmp_path):
    root = tmp_path / "in"
    for person in range(10):
        phantom = draw_patient(person, diseased=person % 2 == 1, slices=1, size=64)
        folder = root / ("covid" if person % 2 else "normal") / f"Doe{person}"
        folder.mkdir(parents=True)
        Image.fromarray(phantom.slices[0]).save(folder / "ct.png")
        Image.fromarray(phantom.lungs[0] & (np.arange(64) < 32)).save(folder / "ct_lungs.png")
    own = {"model.branches.hu": {"region": "lungs", "mask": "given"}, "report.errors": 2}
    run = covnet.train(QUICKEST, own_data(root), own, {"run_dir": str(tmp_path / "run")})
    before = covnet.predict(run, folder, saliency=tmp_path / "maps")
    assert (len(before.scans), before.failures) == (1, [])
    Image.open(folder / "ct_lungs.png").rotate(180).save(folder / "ct_lungs.png")
    assert covnet.predict(run, folder).scans["p_covid"][0] != before.scans["p_covid"][0]
    (folder / "ct_lungs.png").unlink()
    assert "needs a mask of the lungs" in covnet.predict(run, folder).failures[0]
    with pytest.raises(CovnetError, match="no mask of its lungs"):
        covnet.train(QUICKEST, own_data(root), own, {"run_dir": str(tmp_path / "again")})
