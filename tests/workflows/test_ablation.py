"""`covnet ablate`, on cohorts with a useful and a useless column."""

import json
import shutil
from functools import partial

import numpy as np
import pandas as pd
import pytest
import yaml

import covnet
from covnet import CovnetError
from covnet.cli import main
from covnet.runs.variants import by_branch
from tests.cohorts import write_cohort
from tests.runs import QUICKEST, as_file, own_data
from tests.training.test_tracking import records_in

COLUMNS = {"useful": {"columns": ["marker"]}, "useless": {"columns": ["noise"]}}
MODEL = QUICKEST | {"model": {"branches": COLUMNS, "head": {"kind": "logistic"}}}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    rng, ill = np.random.default_rng(0), np.arange(80) % 2
    rows = {
        "patient": [f"MRN77{n}" for n in range(80)],
        "label": np.array(["normal", "covid"])[ill],
        "marker": rng.normal(2.5 * ill),
        "noise": rng.normal(size=80),
    }
    return own_data(write_cohort(tmp_path_factory.mktemp("in"), rows), folds=3)


@pytest.fixture(scope="module")
def ablation(data, tmp_path_factory):
    return covnet.ablate(MODEL, data, overrides={"run_dir": tmp_path_factory.mktemp("a")}, seeds=2)


def test_the_useful_branch_helps_and_the_useless_one_does_not(ablation):
    table = pd.read_csv(ablation / "ablation.csv").query("metric == 'auc'").set_index("model")
    assert table.index.tolist() == ["whole model", "useful alone", "useless alone"]
    assert table["verdict"]["useless alone"] == "better"
    assert table["verdict"]["useful alone"] in ("equal", "inconclusive")
    assert table["p"]["useless alone"] < 0.05 < table["p"]["useful alone"]
    for place, (name, row) in enumerate(table.iterrows()):
        runs = [json.loads(f.read_text()) for f in ablation.glob(f"*/{place}-*/metrics.json")]
        areas = [run["patient"]["auc"]["value"] for run in runs]
        assert (row.value, row.sd) == pytest.approx(
            (np.mean(areas), np.std(areas, ddof=1)), abs=1e-5
        )
        assert not place or row.difference == pytest.approx(
            table.value.iloc[0] - row.value, abs=1e-5
        )
        assert name in (ablation / "ablation.tex").read_text()
    assert "MRN77" not in (ablation / "report.html").read_text()


def test_variants_share_their_folds_and_repeats_do_not(ablation):
    def folds(run):
        return pd.read_csv(ablation / run / "patients.csv").set_index("patient")["fold"].to_dict()

    assert folds("repeat-0/0-whole-model") == folds("repeat-0/2-useless-alone")
    assert folds("repeat-0/0-whole-model") != folds("repeat-1/0-whole-model")


def test_compare_pools_repeats_with_other_folds(ablation):
    runs = [*ablation.glob("*/0-*"), *ablation.glob("*/2-*")]
    assert covnet.compare(*runs)[["seeds", "verdict"]].to_numpy().tolist() == [
        [2, "worse"],
        [2, "secondary"],
    ]
    in_ablation = pd.read_csv(ablation / "ablation.csv").query("model == 'useless alone'").iloc[0]
    whole, useless = sorted(ablation.glob("*/0-*")), sorted(ablation.glob("*/2-*"), reverse=True)
    low = covnet.compare(*useless, *whole)["low"][0]
    assert low == pytest.approx(in_ablation.difference_low, abs=1e-5)


def test_named_variants_run_as_an_array_and_resume(data, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_NAME", "study")
    name = "=50% <b>& $x_1 λ≥"
    variants = {"noise": {"model.branches.useful": None}, name: None}
    (file := tmp_path / "variants.yaml").write_text(yaml.safe_dump(variants, sort_keys=False))
    run, config = tmp_path / "run", as_file(MODEL | data, tmp_path)
    command = ["ablate", "--config", str(config), f"--variants={file}", f"--run_dir={run}"]
    assert main([*command, "--index=1"]) == 0
    assert not (run / "ablation.csv").exists()
    printed = capsys.readouterr().out
    assert printed.count("Classes:") == printed.count("W&B is offline") == 1
    done = [path.stat().st_mtime_ns for path in run.glob("*/1-*/*/best.ckpt")]
    assert main(["ablate", "--resume", str(run)]) == 0
    assert [path.stat().st_mtime_ns for path in run.glob("*/1-*/*/best.ckpt")] == done != []
    row = pd.read_csv(run / "ablation.csv").iloc[5]
    assert (row.model, row.verdict) == (f"'{name}", "better")
    assert r"=50\% $<$b$>$\& \$x\_1 $\lambda$$\ge$" in (run / "ablation.tex").read_text()
    assert "<b>" not in (run / "report.html").read_text()

    sessions = run.rglob("offline-run-*")
    sent = [next(r.run for r in records_in(own) if r.run.run_id) for own in sessions]
    assert sorted(own.job_type for own in sent) == ["ablation", *["crossval"] * 2, *["fold"] * 6]
    assert len({own.run_group for own in sent}) == 1
    assert {"study", "study, noise, repeat 0, fold-2"} <= {own.display_name for own in sent}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"variants": {"a": None, "b": {"data.seed": 1}}}, "share their data"),
        ({"variants": {"a": None, "b": {"model.fusoin": "gated"}}}, "variant 'b'.*no setting"),
        ({"variants": {"model": {"fusion": "gated"}}}, "two or more"),
        ({"variants": {"a": None, "b": {"model.branches.huu": {}}}}, "variant 'b'.*huu"),
        ({"index": 3}, "between 0 and 2"),
    ],
)
def test_bad_plans_are_refused_before_anything_is_written(options, message, data, tmp_path):
    with pytest.raises(CovnetError, match=message):
        covnet.ablate(MODEL, data, overrides={"run_dir": tmp_path / "run"}, **options)
    assert not (tmp_path / "run").exists()


def test_a_plan_can_grow_but_not_change_and_its_data_cannot_change(data, tmp_path, capsys):
    root = shutil.copytree(data["data"]["root"], tmp_path / "in")
    run, first = tmp_path / "run", {"noise": {"model.branches.useful": None}}
    settings = {"run_dir": run, "data.root": root, "test": False}
    ablate = partial(covnet.ablate, MODEL, data, overrides=settings)
    ablate(variants=first | {"typo": {"model.head.l2": 9}}, index=0)
    (table := root / "labels.csv").write_text(
        (text := table.read_text()).replace("normal", "covid", 1)
    )
    with pytest.raises(CovnetError, match="the labels"):
        ablate(variants=first | {"typo": {"model.head.l2": 9}}, index=1)
    table.write_text(text)
    with pytest.raises(CovnetError, match="trained the variant 'noise'"):
        ablate(variants={"noise": None, "both": None})
    ablate(variants=first | {"both": None})
    assert pd.read_csv(run / "ablation.csv")["model"].unique().tolist() == ["noise", "both"]
    assert "validation sets" in (run / "ablation.tex").read_text()

    assert main(["ablate", "--resume", str(run), "--seeds=2"]) == 1
    assert "keeps an ablation's plan" in capsys.readouterr().err
    covnet.resume(run, {"test": True})
    assert "test sets" in (run / "ablation.tex").read_text()
    table.write_text(text.replace("normal", "covid", 1))
    with pytest.raises(CovnetError, match="another label"):
        covnet.resume(run)


def test_three_branches_give_seven_variants():
    variants = by_branch({"model": {"backbone": {}, "branches": {"hu": {}, "lbp": {}}}})
    assert len(variants) == 7
    assert variants["without hu"] == {"model.branches.hu": None}
