"""After any edit, a command computes again or refuses."""

import shutil
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch import nn

import covnet
from covnet import CovnetError, registry
from covnet.config.merging import read_config, write_config
from tests.cohorts import MARKER, write_cohort
from tests.runs import QUICKEST, contents, metrics_of, own_data

VARIANTS = {"marker": {"model.branches.mine": None}, "both": {}}


def extractor(power=1):
    class Mine(nn.Module):
        def __init__(self):
            super().__init__()
            self.mix = nn.Linear(4, 3)
            self.register_buffer("noise", torch.tensor(np.random.default_rng().random(3)).float())

        def forward(self, slices, mask):
            cells = nn.functional.adaptive_avg_pool2d(slices * mask, 2).flatten(1)
            return self.mix(cells**power) + self.noise

    return Mine


def save_weights(path, seed):
    torch.manual_seed(seed)
    torch.save(extractor()().state_dict(), path)


def settings(folder):
    mine = {"weights": str(folder / "mine.pt"), "frozen": True, "region": "lungs", "mask": "given"}
    model = {"branches": {"marker": {"columns": ["marker"]}, "mine": mine}, "head.kind": "logistic"}
    return QUICKEST | {"model": model}, own_data(folder / "scans", folds=3)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """Data and weights, with a run, a cross-validation and an ablation, and a copy of them all."""
    folder, noise = tmp_path_factory.mktemp("study"), np.random.default_rng(0).normal(size=24)
    rows = [
        {"patient": f"MRN{70000 + n}", "label": ("normal", "covid")[n % 2], "note": "none"}
        | {"marker": round(n % 2 + noise[n], 1)}
        for n in range(24)
    ]
    for image in list(write_cohort(folder / "scans", rows).glob("*.png")):
        Image.fromarray(np.pad(np.full((40, 40), 255, "u1"), 12)).save(mask_of(image))
    save_weights(folder / "mine.pt", 0)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(registry._registered, "extractor", {"mine": extractor()})
        covnet.train(*settings(folder), {"run_dir": str(folder / "run")})
        covnet.crossval(*settings(folder), {"run_dir": str(folder / "crossval")})
        ablate(folder, VARIANTS)
    return folder, shutil.copytree(folder, tmp_path_factory.mktemp("copy") / "study")


@pytest.fixture
def study(finished):
    """The study as it was finished, under a new class with the same code."""
    folder, copy = finished
    shutil.rmtree(folder)
    covnet.register("extractor", "mine")(extractor())
    return shutil.copytree(copy, folder)


def mask_of(image):
    return image.with_name(f"{image.stem}_lungs.png")


def ablate(folder, variants, **options):
    overrides = {"run_dir": folder / "ablation"}
    return covnet.ablate(*settings(folder), overrides=overrides, variants=variants, **options)


def edit_table(folder, **columns):
    path = folder / "scans/labels.csv"
    pd.read_csv(path).assign(**columns).to_csv(path, index=False)


def turn(path):
    Image.open(path).rotate(20).save(path)


EDITS = {
    "pixels": lambda folder: turn(folder / "scans/3.png"),
    "labels": lambda folder: edit_table(folder, label=lambda t: np.roll(t["label"], 1)),
    "ids": lambda folder: edit_table(
        folder, patient=lambda t: [*t["patient"][:22], *t["patient"][:2]]
    ),
    "column": lambda folder: edit_table(folder, marker=lambda t: t["marker"].mask(t.index == 5, 9)),
    "masks": lambda folder: turn(mask_of(folder / "scans/3.png")),
    "weights": lambda folder: save_weights(folder / "mine.pt", 1),
    "code": lambda folder: covnet.register("extractor", "mine")(extractor(power=2)),
}


def new_fold(folder):
    shutil.rmtree(folder / "crossval/fold-0")
    before = contents(folder)
    try:
        covnet.crossval(*settings(folder), {"run_dir": str(folder / "crossval"), "data.fold": 0})
    finally:
        assert contents(folder) == before


COMMANDS = {
    "resume": lambda folder: covnet.resume(folder / "run"),
    "resume the folds": lambda folder: covnet.resume(folder / "crossval"),
    "train a missing fold": new_fold,
    "ablate again": lambda folder: ablate(folder, VARIANTS),
    "one more variant in an array": lambda folder: ablate(folder, VARIANTS | {"too": {}}, index=2),
}


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("command", COMMANDS)
def test_what_was_learnt_from_other_sources_is_not_continued(command, edit, study):
    EDITS[edit](study)
    checkpoints = {path: data for path, data in contents(study).items() if path.suffix == ".ckpt"}
    with pytest.raises(CovnetError, match=r"has changed|other values"):
        COMMANDS[command](study)
    assert {path for path in contents(study) if path.suffix == ".ckpt"} <= checkpoints.keys()


@pytest.mark.parametrize("edit", ["labels", "ids", "column", "code"])
@pytest.mark.parametrize("name", ["run", "crossval"])
def test_a_test_set_that_is_no_longer_the_runs_own_is_not_scored(name, edit, study):
    EDITS[edit](study)
    with pytest.raises(CovnetError, match=r"has changed|other values"):
        covnet.evaluate(study / name)


@pytest.mark.parametrize("command", [covnet.load, covnet.export, covnet.predict])
def test_a_stored_model_notices_other_code(command, study):
    EDITS["code"](study)
    arguments = {covnet.export: [study / "out"], covnet.predict: [study / "scans/labels.csv"]}
    with pytest.raises(CovnetError, match=r"extractor 'mine' .* now gives other values"):
        command(study / "run", *arguments.get(command, []))


@pytest.mark.parametrize("kind", ["fusion", "head", "loss"])
def test_every_kind_of_part_is_watched(kind, study):
    def register(factor):
        class Part(nn.Module):
            def __init__(self, *sizes):
                super().__init__()

            def forward(self, values, labels=None):
                if kind == "fusion":
                    return factor * torch.cat(list(values.values()), 1)
                return factor * (values.exp()[:, 0] if kind == "loss" else values[:, :2])

        covnet.register(kind, "mine")(Part)

    key = {"fusion": "model.fusion", "head": "model.head.kind", "loss": "model.loss.name"}[kind]
    trained = {"model.head.kind": "fc", "model.branches.mine.frozen": False, key: "mine"}
    register(1)
    run = covnet.train(*settings(study), trained, {"run_dir": str(study / "new"), "test": False})
    register(2)
    with pytest.raises(CovnetError, match=f"the {kind} 'mine'"):
        covnet.resume(run, {"trainer.max_epochs": 3})


@pytest.mark.parametrize("file", ["run/config.yaml", "ablation/ablation.yaml"])
def test_settings_that_were_edited_by_hand_are_noticed(file, study):
    config = read_config(study / file)
    edited = config["variants"]["both"] if "variants" in config else config
    edited["model.head.l2"] = 0.5
    write_config(study / file, config)
    with pytest.raises(CovnetError, match=r"the setting model\.head\.l2"):
        covnet.resume((study / file).parent)


@pytest.mark.parametrize(
    "first_task",
    [partial(covnet.crossval, {"data.fold": 0}), partial(covnet.ablate, index=0)],
    ids=["crossval", "ablate"],
)
def test_a_task_of_an_array_names_the_setting_in_which_it_differs(first_task, tmp_path):
    data = {"name": "phantoms", "people": 15, "depth": 1, "folds": 2}
    common = QUICKEST, {"model.branches.lbp": {}, "data": data, "run_dir": str(tmp_path / "run")}
    first_task(*common)
    with pytest.raises(CovnetError, match=r"data\.seed is 3, and was 0"):
        first_task(*common, {"data.seed": 3})


def test_saving_the_table_again_changes_nothing(study):
    path = study / "scans/labels.csv"
    pd.read_csv(path)[::-1].to_csv(path, index=False, sep=";", decimal=",", float_format="%.2f")
    before = contents(study / "run")
    assert contents(covnet.resume(study / "run")) == before


@pytest.mark.parametrize("name", ["run", "crossval"])
def test_a_column_that_is_only_reported_is_reported_again(name, study):
    edit_table(study, note="corrected")
    weights = {path: path.read_bytes() for path in (study / name).rglob("*.ckpt")}
    covnet.resume(study / name)
    assert set(pd.read_csv(study / name / "predictions.csv")["note"]) == {"corrected"}
    assert weights == {path: path.read_bytes() for path in weights}


def test_a_deleted_fold_of_an_ablation_is_missed_and_trained_again(study):
    table = study / "ablation/ablation.csv"
    before = table.read_text()
    shutil.rmtree(study / "ablation/repeat-0/1-both/fold-1")
    ablate(study, VARIANTS, index=0)
    assert not table.exists()
    ablate(study, VARIANTS)
    assert table.read_text() == before


def test_an_ablation_has_one_copy_of_the_frozen_weights_and_no_page_for_a_fold(study):
    folder = study / "ablation"
    assert [path.parent for path in folder.rglob("frozen")] == [folder]
    assert list(folder.glob("repeat-*/*/fold-*/*.html")) == []


def test_new_rows_and_edited_notes_leave_the_test_set_as_it_was(study, caplog):
    before = covnet.evaluate(study / "run")["slice"]
    for name in ("3.png", "3_lungs.png"):
        shutil.copy(study / "scans" / name, study / "scans" / name.replace("3", "99"))
    table = pd.read_csv(study / "scans/labels.csv").assign(note="edited")
    new_row = table[3:4].assign(path="99.png", patient="MRN99", marker=7)
    pd.concat([table, new_row]).to_csv(study / "scans/labels.csv", index=False)
    with caplog.at_level("INFO"):
        assert covnet.evaluate(study / "run")["slice"] == before
    assert "Only the run's own test set is scored" in caplog.text


def test_a_stopped_run_is_not_passed_off_as_tested(study):
    (study / "run/metrics.json").unlink()
    assert "--resume" in covnet.predict(study / "run", study / "scans/labels.csv").track_record
    card = (covnet.export(study / "run", study / "out", skip_onnx=True) / "README.md").read_text()
    assert "had not finished" in card
    assert "and tested" not in card


@pytest.mark.parametrize("name", ["out.csv", "out_scans.csv"])
def test_predictions_with_a_column_of_the_users_are_not_replaced(name, study):
    predict = partial(
        covnet.predict, study / "run", study / "scans/labels.csv", out=study / "out.csv"
    )
    predict()
    predict()
    pd.read_csv(study / name).assign(my_reading="covid").to_csv(study / name, index=False)
    before = contents(study)
    with pytest.raises(CovnetError, match="column of your own, 'my_reading'"):
        predict()
    assert contents(study) == before


def test_merged_data_may_move(tmp_path):
    rows = {"label": ["normal", "covid"] * 6, "marker": np.arange(12) % 5}
    for first, name in ((0, "north"), (50, "south")):
        patients = {"patient": [f"MRN{70000 + first + n}" for n in range(12)]}
        write_cohort(tmp_path / "here" / name, rows | patients, first)
    sets = {
        name: {"name": "folder", "root": f"{tmp_path}/here/{name}"} for name in ("north", "south")
    }
    data = {"data": {"name": "merged", "sets": sets}}
    run = covnet.train(MARKER, data, overrides={"run_dir": tmp_path / "run"})
    before = covnet.evaluate(run)["slice"]
    (tmp_path / "here").rename(tmp_path / "there")
    (run / "metrics.json").unlink()
    moved = {f"data.sets.{name}.root": tmp_path / "there" / name for name in sets}
    assert covnet.evaluate(run, overrides=moved)["slice"] == before
    assert metrics_of(covnet.resume(run, moved))["slice"] == before


@pytest.mark.parametrize(
    ("patience", "said"),
    [(None, "was set to 3, and later to 5 epochs"), (1, "stopped after 3 epochs or")],
)
def test_the_methods_give_the_cosine_schedule_that_ran(patience, said, study, tmp_path):
    # At a rate of 0, validation never improves.
    optimizer = {"schedule": "cosine", "patience": patience, "lr": 0}
    model = {"model": {"head.kind": "fc", "optimizer": optimizer}, "trainer.max_epochs": 3}
    run = covnet.train(MARKER, own_data(study / "scans"), model, {"run_dir": str(tmp_path / "run")})
    covnet.resume(run, {"trainer.max_epochs": 5})
    assert said in (run / "paper/methods.txt").read_text(encoding="utf-8")
