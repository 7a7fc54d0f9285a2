"""Learning from whole scans, by attention over their slices."""

import io

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import roc_auc_score

import covnet
from covnet.models import HeadSpec
from covnet.models.fitted import FeatureFile
from covnet.models.fitted.attention import ScanAttention
from tests.runs import QUICKEST, TINY, metrics_of, own_data, phantom_hu, split_of, write_images
from tests.scans import write_nifti

ATTENTION = {"model.head.kind": "attention"}


def test_attention_finds_the_few_slices_that_matter():
    rng = np.random.default_rng(0)
    scans = np.repeat(np.arange(160), rng.integers(5, 40, 160))
    sick = (scans % 2 == 1) & np.append(True, np.diff(scans) > 0)  # one slice of every second scan
    x = (
        torch.tensor(rng.normal(size=(len(scans), 20)) + 5 * sick[:, None] * np.eye(20)[0]).float()
        / 4
    )
    known = scans < 100
    features = FeatureFile(io.BytesIO(), 20, scans=scans[known])
    features.append(x[known])
    head = ScanAttention(1, 2, HeadSpec("attention"))
    head.fit(features, scans[known] % 2, np.ones(2), seed=0)
    weights = [head.attention(x[scans == scan]).softmax(0) for scan in range(100, 160)]
    scores = [w @ head(x[scans == n])[:, 1] for n, w in enumerate(weights, 100)]
    assert roc_auc_score(np.arange(60) % 2, scores) > 0.95
    assert np.mean([own.argmax() == 0 for own in weights[1::2]]) > 0.9


def test_a_scans_answer_is_the_head_on_its_pooled_features(tmp_path):
    for person in range(10):
        hu = phantom_hu(person, diseased=person % 2, slices=3 + person)
        write_nifti(tmp_path / "in" / ("covid" if person % 2 else "normal") / f"{person}.nii", hu)
    data = own_data(tmp_path / "in", open_lungs="all", batch_size=4)
    run = covnet.train(QUICKEST, data, ATTENTION, {"run_dir": str(tmp_path / "run")})
    scan, *_ = pd.read_csv(run / "scans.csv").to_dict("records")
    network = covnet.load(run).network
    fused = network.fuse(
        network.spec.canvas(covnet.read_scan(tmp_path / "in" / scan["scan"]).slices)
    )
    weights = network.head.attention(fused).softmax(0)
    answer = network.head((weights @ fused)[None]).softmax(1).detach().numpy()
    expected = covnet.load(run).decision.scans.risks(answer)[0, 1]
    found = covnet.predict(run, tmp_path / "in" / scan["scan"], precision="32")
    assert [scan["p_covid"], *found.scans["p_covid"]] == pytest.approx([expected] * 2, abs=2e-3)
    np.testing.assert_allclose(found.slices["attention"], weights, atol=1e-4)
    assert found.scans["deciding_slice"].tolist() == [weights.argmax()]
    assert covnet.evaluate(run)["patient"] == metrics_of(run)["patient"]


def test_a_backbone_that_trains_is_trained_first(tmp_path):
    run = covnet.train(TINY, ATTENTION, {"run_dir": str(tmp_path)})
    own, first = (covnet.load(r).network.branches["backbone"] for r in (run, run / "stage-cnn"))
    torch.testing.assert_close(own.extractor.state_dict(), first.extractor.state_dict())


def test_scans_are_not_formed_from_their_labels(tmp_path):
    rows = ["path,label,patient"]
    for person in range(6):
        write_images(tmp_path / "in", person, [f"{person}a.png", f"{person}b.png"])
        rows += [f"{person}a.png,covid,P{person}", f"{person}b.png,normal,P{person}"]
    (tmp_path / "in/labels.csv").write_text("\n".join(rows))
    split = split_of(tmp_path / "in", tmp_path / "run")
    assert split["scan"].tolist() == split["patient"].tolist()
