import numpy as np
import pandas as pd
import pytest
import torch

import covnet
from covnet.models import FusionNetwork
from covnet.storage.cache import Cache
from tests.runs import TINY, assert_same_weights


def frozen(folder, **overrides):
    return covnet.train(TINY, "frozen.yaml", overrides={"run_dir": folder, **overrides})


@pytest.fixture
def extracted(monkeypatch):
    """The number of slices that have gone through the backbone."""
    counts = []

    def extract(self, slices, keys, *rest, original=FusionNetwork.extract):
        counts.append(len(slices) * ("backbone" in keys))
        return original(self, slices, keys, *rest)

    monkeypatch.setattr(FusionNetwork, "extract", extract)
    return counts


def test_a_second_run_skips_the_pass_and_damage_is_recomputed(empty_cache, tmp_path, extracted):
    first = frozen(tmp_path / "first")
    assert sum(extracted) >= 45
    extracted.clear()
    assert_same_weights(frozen(tmp_path / "second") / "last.ckpt", first / "last.ckpt")
    assert sum(extracted) == 0
    for entry in sorted(empty_cache.rglob("*.entry"))[::3]:
        entry.write_bytes(entry.read_bytes()[::-1])
    third = frozen(tmp_path / "third")
    assert sum(extracted) > 0
    assert_same_weights(third / "last.ckpt", first / "last.ckpt")

    table = pd.read_csv(first / "predictions.csv")
    (root,) = (empty_cache / "phantoms").iterdir()
    slices = torch.cat([covnet.read_scan(root / path).slices for path in table["path"]])
    live = covnet.load(first)(slices).softmax(1)[:, 1].detach()
    np.testing.assert_allclose(table["p_covid"], live, atol=1e-4)


@pytest.mark.usefixtures("empty_cache")
def test_the_key_covers_weights_settings_and_precision(tmp_path):
    changes = [
        ({}, 2),
        ({"model.head.dropout": 0.1, "model.backbone.scaling": "standard"}, 0),
        ({"seed_everything": 1}, 1),  # other random weights
        ({"model.branches.hu.options.log": False}, 1),
        ({"model.branches.hu.region": "lungs"}, 1),
        ({"data.canvas.fit": "pad"}, 2),
        ({"trainer.precision": "bf16-mixed"}, 2),
        ({"model.window": {"center": 0.4}}, 0),
    ]
    for number, (change, new_branches) in enumerate(changes):
        before = Cache().usage()["features"][0]
        frozen(tmp_path / str(number), **change, **{"trainer.max_epochs": 1})
        assert Cache().usage()["features"][0] - before == 45 * new_branches, change
