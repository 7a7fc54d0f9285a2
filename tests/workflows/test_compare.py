import shutil

import pandas as pd
import pytest

import covnet
from covnet.cli import main
from tests.runs import TINY, metrics_of

QUICK = {
    "model": {"backbone": None, "augmentation": None},
    "data.people": 30,
    "trainer.max_epochs": 1,
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("compared")
    settings = {
        "a0": {},
        "a1": {"seed_everything": 1},
        "b0": {"model.branches.lbp": {}},
        "b1": {"model.branches.lbp": {}, "seed_everything": 1},
        "fold": {"data.fold": 1},
    }
    return {
        k: covnet.train(TINY, QUICK, s, {"run_dir": str(folder / k)}) for k, s in settings.items()
    }


def test_seeds_are_pooled_and_a_repeat_counts_once(runs, tmp_path):
    repeat = shutil.copytree(runs["b0"], tmp_path / "repeat")
    table = covnet.compare(runs["a0"], runs["b0"], runs["a1"], repeat, runs["b1"], metrics=["auc"])
    aucs = {key: metrics_of(run)["patient"]["auc"]["value"] for key, run in runs.items()}
    (row,) = table.to_dict("records")
    assert (row["seeds"], row["baseline_seeds"]) == (2, 2)
    assert row["difference"] == pytest.approx(
        (aucs["b0"] + aucs["b1"] - aucs["a0"] - aucs["a1"]) / 2
    )


def test_runs_with_equal_settings_and_other_results_are_two_models(runs, tmp_path):
    edited = shutil.copytree(runs["b0"], tmp_path / "edited")
    shutil.copy(runs["b1"] / "predictions.csv", edited)
    table = covnet.compare(runs["a0"], runs["b0"], edited, metrics=["auc"])
    assert table["model"].tolist() == [str(runs["b0"]), str(edited)]


def test_the_seeds_of_evaluated_runs_are_pooled(runs, tmp_path):
    names = ["a0", "b0", "a1", "b1"]
    for name in names:
        covnet.evaluate(runs[name], out=tmp_path / name)
    evaluated = covnet.compare(*(tmp_path / name for name in names))
    assert evaluated[["seeds", "baseline_seeds"]].eq(2).all(axis=None)
    assert evaluated["p"].tolist() == pytest.approx(covnet.compare(*map(runs.get, names))["p"])


def test_the_command_prints_verdicts_and_keeps_existing_files(runs, tmp_path, capsys):
    command = [
        "compare",
        str(runs["a0"]),
        str(runs["a1"]),
        "--level=scan",
        f"--out={tmp_path}/c.csv",
    ]
    assert main(command) == 0
    shown = capsys.readouterr().out
    assert all(verdict in shown for verdict in pd.read_csv(tmp_path / "c.csv")["verdict"])
    assert "With one seed" in shown
    assert main(command) == 1


def test_what_cannot_be_compared_is_refused(runs, trained_unet, tmp_path):
    edited = shutil.copytree(runs["b0"], tmp_path / "edited")
    pd.read_csv(edited / "split.csv").assign(fingerprint="x").to_csv(edited / "split.csv")
    for other, message in (
        (runs["fold"], "different test sets"),
        (edited, "other pixels"),
        (trained_unet, "only classifiers"),
        (tmp_path, "no metrics.json"),
        (runs["a0"], "at least two"),
    ):
        with pytest.raises(covnet.CovnetError, match=message):
            covnet.compare(runs["a0"], other)
