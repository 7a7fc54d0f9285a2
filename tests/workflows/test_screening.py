"""Training and `evaluate` use the scans to which `predict` gives an answer, and no others."""

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import covnet
from covnet import CovnetError
from covnet.data import assembly
from covnet.data.phantom import draw_patient
from tests.cohorts import mediastinal
from tests.runs import QUICKEST, metrics_of, own_data


def write_cohort(root, people, odd=(), **columns):
    """Write an image for each person, with its lesion mask. Some are in a mediastinal window."""
    for folder in ("images", "lesions"):
        (root / folder).mkdir(parents=True)
    for n in people:
        phantom = draw_patient([1000, n], diseased=n % 2 == 1, slices=1, size=64)
        pixels = mediastinal(phantom.slices[0]) if n in odd else phantom.slices[0]
        Image.fromarray(pixels).save(root / f"images/{n}.png")
        Image.fromarray(phantom.lesions[0].astype("u1") * 255).save(root / f"lesions/{n}.png")
    rows = {
        "path": [f"{n}.png" for n in people],
        "label": [("normal", "covid")[n % 2] for n in people],
        "patient": [f"MRN{7000 + n}" for n in people],
    }
    pd.DataFrame(rows | columns).to_csv(root / "images/labels.csv", index=False)
    return root / "images"


def train(root, **settings):
    return covnet.train(QUICKEST, own_data(root, **settings), {"run_dir": f"{root}-run"})


def paths_in(run):
    return set(pd.read_csv(run / "split.csv")["path"])


@pytest.mark.parametrize(("odd", "accepted"), [([0], False), ([0, 1], True)])
def test_every_command_has_one_rule_for_other_windows(odd, accepted, tmp_path):
    parts = ["train"] * 12 + ["val"] * 4 + ["test"] * 4
    run = train(write_cohort(tmp_path / "own", range(20), odd, part=parts))
    assert ("0.png" in paths_in(run), len(paths_in(run))) == (accepted, 19 + accepted)

    other = write_cohort(tmp_path / "other", range(100, 108), odd=[100, 101, 102])
    noise = np.random.default_rng(0).integers(0, 255, (64, 64), "u1")
    Image.fromarray(noise).save(other / "107.png")
    answered = {path.rpartition("/")[2] for path in covnet.predict(run, other).scans["scan"]}
    metrics = covnet.evaluate(run, own_data(other), out=tmp_path / "out")
    assert set(pd.read_csv(tmp_path / "out/predictions.csv")["path"]) == answered
    refused = pd.read_csv(tmp_path / "out/refused.csv")["path"].tolist()
    assert refused == ["100.png", "101.png", "102.png"] * (not accepted) + ["107.png"]
    assert (metrics["refused"], len(answered)) == (len(refused), 8 - len(refused))


def test_a_users_masks_are_screened_and_a_published_set_stays_whole(tmp_path):
    write_cohort(root := tmp_path / "masks", range(24), odd=[0])
    (root / "images/labels.csv").unlink()
    by_slice = {"protocol": "published", "folds": 3}
    for name, count in (("masks", 23), ("medseg", 24)):
        data = own_data(root, name=name, **by_slice)
        run = covnet.train(QUICKEST, data, {"run_dir": str(tmp_path / f"run-{name}")})
        assert len(paths_in(run)) == count


def test_stored_runs_keep_their_rows(tmp_path, monkeypatch):
    data = own_data(write_cohort(tmp_path, range(20), odd=[0]), folds=3)
    with monkeypatch.context() as patch:
        patch.setattr(assembly, "MIN_ODD_SHARE", 0)
        run = covnet.crossval(QUICKEST, data, {"run_dir": str(tmp_path / "run"), "data.fold": 0})
    assert metrics_of(covnet.resume(run))["counts"]["scans"] == 20
    assert covnet.evaluate(run)["counts"]["scans"] == 20


def test_a_class_whose_scans_are_all_left_out_is_refused(tmp_path):
    root = write_cohort(tmp_path, range(20), odd=[0], label=["covid"] + ["normal"] * 19)
    with pytest.raises(CovnetError, match=r"class 'covid' was left out.*lung window"):
        train(root)


@pytest.mark.parametrize(
    ("columns", "settings", "cause"),
    [
        ({"part": ["test", "test", "val"] + ["train"] * 9}, {}, "val set.*`part`"),
        ({"part": ["test"] + ["train"] * 11}, {}, "test set.*`part`"),
        ({"part": ["train", "test"] * 5 + ["test"] * 2}, {}, "train set.*`part`"),
        ({"part": ["train", "test"] * 6}, {"fold": 0}, "train set.*`part`"),
        ({"site": ["B", "A"] * 6}, {"group": "site"}, "train set.*site 'A'"),
    ],
)
def test_a_split_that_lacks_a_class_names_what_decided_it(columns, settings, cause, tmp_path):
    with pytest.raises(CovnetError, match=cause) as refusal:
        train(write_cohort(tmp_path, range(12), **columns), **settings)
    assert "data.seed" not in str(refusal.value)
    assert "data.folds" not in str(refusal.value)
