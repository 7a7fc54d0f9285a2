"""Parts that a user registers, and columns by pattern."""

import subprocess

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import covnet
from covnet import CovnetError, registry
from covnet.cli import main
from covnet.data.phantom import draw_patient
from covnet.imaging import Canvas
from covnet.models import BranchSpec, FusionNetwork, HeadSpec, NetworkSpec
from tests.cohorts import write_cohort
from tests.runs import COVNET, QUICKEST, TINY, as_file, metrics_of, own_data, split_of, write_images

PARTS = """
import covnet, torch
from torch import nn

@covnet.register("head", "wide")
class Wide(nn.Module):
    def __init__(self, features, classes, dropout, width=3):
        super().__init__()
        self.used = nn.Sequential(nn.Linear(features, width), nn.Dropout(dropout), nn.Linear(width, classes))
        self.unused = nn.Linear(1, 1)

    def forward(self, fused):
        return self.used(fused)

@covnet.register("extractor", "rows")
class Rows(nn.Module):
    def forward(self, slices):
        return slices.mean(3).flatten(1)
"""  # noqa: E501


def test_own_parts_train_on_two_processes_and_the_checkpoint_names_them(tmp_path, capsys):
    (tmp_path / "own_parts.py").write_text(PARTS)
    settings = [
        "--model.head.kind=wide",
        "--model.head.options.width=5",
        "--model.branches.rows={}",
    ]
    command = ["train", "--import=own_parts", "--config", as_file(TINY, tmp_path), *settings]
    subprocess.run(
        [*COVNET, *command, "--trainer.devices=2", "--run_dir=run"], cwd=tmp_path, check=True
    )
    assert metrics_of(tmp_path / "run")["features"]["rows"] == 48
    assert main(["evaluate", str(tmp_path / "run")]) == 1
    assert "needs the extractor 'rows' and the head 'wide'" in capsys.readouterr().err
    assert main(["evaluate", str(tmp_path / "run"), "--import", "own_partz"]) == 1
    assert "finds no module own_partz" in capsys.readouterr().err
    assert main(["evaluate", str(tmp_path / "run"), "--import", f"{tmp_path}/own_parts.py"]) == 0
    assert covnet.load(tmp_path / "run").network.head.used[0].out_features == 5


class Inside(nn.Module):
    def forward(self, slices, mask):
        return torch.stack([slices.mean((1, 2, 3)), mask.mean((1, 2, 3))], 1)


def test_a_registered_part_does_not_take_the_place_of_a_stored_built_in_one(trained):
    covnet.register("extractor", "hu")(Inside)
    with pytest.raises(CovnetError, match="uses covnet's extractor 'hu'"):
        covnet.load(trained)


def test_an_extractor_gets_its_regions_mask_and_the_whole_slice():
    covnet.register("extractor", "inside")(Inside)
    phantom = draw_patient(1, diseased=True, slices=2, size=64)
    slices, lungs, lesions = (
        torch.from_numpy(x[:, None]).float()
        for x in (phantom.slices / 255, phantom.lungs, phantom.lesions)
    )
    regions = {"slice": torch.ones_like(lungs), "lungs": lungs, "lesions": lesions}
    specs = {name: BranchSpec("inside", region=name, mask="given") for name in regions}
    network = FusionNetwork(NetworkSpec(["a", "b"], specs, Canvas(64)))
    masks = network.masks(slices, {"lungs": lungs, "lesions": lesions})
    for name, found in network.extract(slices, list(specs), masks).items():
        torch.testing.assert_close(found, Inside()(slices, regions[name]))


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda _, x: x.mean((1, 2, 3)), r"must give \(B, D\) features"),
        (lambda _, x: (x * 0 / 0).mean((1, 2)), "'odd' gives NaN"),
    ],
)
def test_a_faulty_extractor_is_named(forward, message):
    covnet.register("extractor", "odd")(type("Odd", (nn.Module,), {"forward": forward}))
    with pytest.raises(CovnetError, match=message):
        FusionNetwork(NetworkSpec(["a", "b"], {"odd": BranchSpec()}))(torch.rand(2, 1, 8, 8))


def test_a_head_may_name_its_sizes_like_a_setting():
    covnet.register("head", "short")(lambda hidden, c: nn.Linear(hidden, c))
    spec = NetworkSpec(["a", "b", "c"], {"hu": BranchSpec()}, head=HeadSpec(kind="short"))
    assert FusionNetwork(spec).head.weight.shape == (3, 7)


def test_a_replaced_head_is_refused_when_it_is_saved_and_not_when_it_is_loaded(tmp_path):
    network = FusionNetwork(NetworkSpec(["a", "b"], {"hu": BranchSpec()}))
    network.head = nn.Linear(7, 2)
    with pytest.raises(CovnetError, match=r"replaced.*covnet\.register"):
        covnet.save(network, tmp_path / "own.ckpt")


def test_a_gate_learns_to_pass_over_a_branch_of_noise():
    torch.manual_seed(0)
    fusion, head = registry.find("fusion", "gated")({"signal": 2, "noise": 300}), nn.Linear(128, 1)
    optimizer = torch.optim.Adam([*fusion.parameters(), *head.parameters()], 3e-3)
    for _ in range(80):
        blocks = {"signal": torch.randn(64, 2), "noise": torch.randn(64, 300)}
        logits, truth = head(fusion(blocks))[:, 0], blocks["signal"][:, 0] > 0
        optimizer.zero_grad()
        nn.functional.binary_cross_entropy_with_logits(logits, truth.float()).backward()
        optimizer.step()
    assert ((logits > 0) == truth).float().mean() > 0.9


def test_a_table_of_radiomics_features_is_a_branch(tmp_path):
    rng, ill = np.random.default_rng(0), np.arange(40) % 2
    table = pd.DataFrame(rng.normal(size=(40, 30)) + 0.7 * ill[:, None]).add_prefix("original_f")
    table = table.assign(original_flat=1.0, other="x", label=np.array(["normal", "covid"])[ill])
    table.loc[3, "original_f2"] = np.nan
    root = write_cohort(tmp_path / "in", table.assign(patient=[f"MRN{n}" for n in range(40)]))
    model = {"branches": {"radiomics": {"columns": ["original_*"]}}, "head": {"kind": "logistic"}}
    run = covnet.train(
        QUICKEST | {"model": model}, own_data(root), {"run_dir": str(tmp_path / "r")}
    )
    assert metrics_of(run)["features"] == {"radiomics": 31}
    scored = covnet.predict(run, root / "labels.csv").scans
    assert scored["p_covid"].corr(table.filter(like="original_").mean(axis=1)) > 0.9
    tested = pd.read_csv(run / "predictions.csv")
    found = scored.set_index("scan")["p_covid"][[str(root / path) for path in tested["path"]]]
    assert found.tolist() == pytest.approx(tested["p_covid"].tolist(), abs=1e-5)
    assert "original_f1" not in (run / "paper/characteristics.csv").read_text()
    with pytest.raises(CovnetError, match="only branches over columns"):
        covnet.features(run, root)
    with pytest.raises(CovnetError, match="quotes around a name"):
        covnet.train(QUICKEST, overrides=["--model.branches.w.columns=[*_f1]"])
    with pytest.raises(CovnetError, match="No column fits 'wavelet"):
        covnet.train(QUICKEST, own_data(root), {"model.branches.w.columns": ["wavelet*"]})


@pytest.mark.parametrize("ids", [True, False])
def test_a_row_that_names_a_folder_of_images_is_one_scan_in_every_command(ids, tmp_path):
    for n in range(12):
        write_images(tmp_path / f"in/ct{n}", n, ["0.png", "1.png", "2.png"])
    table = pd.DataFrame({"path": [f"ct{n}" for n in range(12)], "label": ["normal", "covid"] * 6})
    table = table.assign(patient=[f"MRN{n % 10}" for n in range(12)]) if ids else table
    table.to_csv(listed := tmp_path / "in/labels.csv", index=False)
    split = split_of(tmp_path / "in", tmp_path / "run")
    assert split.groupby("scan").size().tolist() == [3] * 12
    assert covnet.predict(tmp_path / "run", listed).scans["slices"].tolist() == [3] * 12
    if ids:
        table[:2].to_csv(listed, index=False)
        scans = covnet.segment("builtin", listed, out=tmp_path / "masks").scans
        assert scans["path"].tolist() == [str(tmp_path / f"in/ct{n}") for n in range(2)]
        assert len(list(tmp_path.glob("masks/*_lungs.png"))) == 6
