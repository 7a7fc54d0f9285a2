"""Every public callback of Lightning, under `covnet.train` and under the user's own Trainer."""

import shutil
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch
import yaml
from pytorch_lightning import Trainer, callbacks
from pytorch_lightning.cli import LightningCLI
from pytorch_lightning.loggers import CSVLogger
from pytorch_lightning.tuner import Tuner

import covnet
from covnet import CovnetError
from covnet.data.augmentation import Augmentation
from covnet.data.sets import Phantoms
from covnet.imaging import Canvas
from covnet.models import BranchSpec, HeadSpec
from covnet.storage.checkpoint import read_history
from covnet.training import Classifier, Loss, Optimization
from covnet.training.history import best_record, plateaus
from tests.runs import QUICKEST, ROOT, TINY, assert_same_weights, metrics_of, weights_of

QUIET = {"enable_progress_bar": False, "enable_model_summary": False, "log_every_n_steps": 1}
PLAIN = {"model.augmentation": None, "data.canvas.size": 32, "model.optimizer.lr": 0.01}
UNTESTED = PLAIN | {"trainer.limit_test_batches": 0}
SWA = {"swa_lrs": 0.01, "swa_epoch_start": 1, "annealing_epochs": 1}


class Finetuning(callbacks.BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.backbone)

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(module.backbone, optimizer)


class Writer(callbacks.BasePredictionWriter):
    def write_on_batch_end(self, trainer, module, prediction, *_):
        module.written = prediction


class Bar(callbacks.ProgressBar):
    def enable(self): ...
    def disable(self): ...


def batch_size_of(batch):
    return len(batch.rows)


# Abstract callbacks are tried through a subclass.
SUBCLASSES = {"BaseFinetuning": Finetuning, "BasePredictionWriter": Writer, "ProgressBar": Bar}
ARGUMENTS = {
    "BackboneFinetuning": {"unfreeze_backbone_at_epoch": 1},
    "BatchSizeFinder": {"max_trials": 2, "steps_per_trial": 1},
    "EMAWeightAveraging": {"decay": 0.5},
    "EarlyStopping": {"monitor": "val/loss", "stopping_threshold": 100.0},
    "GradientAccumulationScheduler": {"scheduling": {1: 2}},
    # These are too few steps for a suggestion, so the search must leave no trace.
    "LearningRateFinder": {"num_training_steps": 5},
    "ModelPruning": {"pruning_fn": "l1_unstructured", "amount": 0.3},
    "OnExceptionCheckpoint": {"dirpath": "."},
    "StochasticWeightAveraging": SWA,
    "ThroughputMonitor": {"batch_size_fn": batch_size_of, "window_size": 2},
}
CHANGE_THE_WEIGHTS = {
    *("BackboneFinetuning", "BaseFinetuning", "BatchSizeFinder", "EMAWeightAveraging"),
    *("EarlyStopping", "GradientAccumulationScheduler", "ModelPruning"),
    *("StochasticWeightAveraging", "WeightAveraging"),
}


@pytest.fixture(autouse=True)
def _in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def as_setting(name, **arguments):
    kind = SUBCLASSES.get(name)
    path = f"{__name__}.{kind.__name__}" if kind else f"pytorch_lightning.callbacks.{name}"
    arguments = ARGUMENTS.get(name, {}) | arguments
    if "batch_size_fn" in arguments:
        arguments |= {"batch_size_fn": f"{__name__}.batch_size_of"}
    return {"trainer": {"callbacks": [{"class_path": path, "init_args": arguments}]}}


def small_data(**settings):
    return Phantoms(people=15, depth=3, canvas=Canvas(32), **{"batch_size": 7} | settings)


def small_task(data, **settings):
    torch.manual_seed(0)
    backbone = BranchSpec("test_resnet", pretrained=False)
    settings = {"backbone": backbone, "branches": {"hu": BranchSpec()}} | settings
    return Classifier(data.classes, intake=data.intake, **settings)


def own_trainer(*given, **options):
    return Trainer(**{"max_epochs": 2, "logger": CSVLogger(".")} | options, callbacks=[*given])


def flat(model):
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()])


@pytest.fixture(scope="module")
def plain_run(tmp_path_factory):
    return covnet.train(TINY, UNTESTED, {"run_dir": str(tmp_path_factory.mktemp("plain"))})


@pytest.fixture(scope="module")
def plain_task(tmp_path_factory):
    task = small_task(data := small_data())
    Trainer(max_epochs=2, logger=False, enable_checkpointing=False, **QUIET).fit(task, data)
    return task


def validation_loss(run, checkpoint="best.ckpt"):
    task = Classifier.load_from_checkpoint(run / checkpoint)
    trainer = Trainer(logger=False, **QUIET)
    return trainer.validate(task, small_data(), verbose=False)[0]["val/loss"]


@pytest.mark.parametrize("name", callbacks.__all__)
def test_every_callback_works_in_a_run(name, plain_run):
    if name == "BasePredictionWriter":
        with pytest.raises(CovnetError, match=r"Writer cannot be used.*predictions\.csv"):
            covnet.train(TINY, UNTESTED, as_setting(name))
        return
    run = covnet.train(TINY, UNTESTED, as_setting(name))
    before, after = (weights_of(folder / "last.ckpt") for folder in (plain_run, run))
    is_changed = any(not torch.equal(before[key], after[key]) for key in before)
    assert is_changed == (name in CHANGE_THE_WEIGHTS)
    if is_changed:  # The model that is kept is the one that was validated.
        record = best_record(read_history(run / "last.ckpt"), "val/loss")
        assert validation_loss(run) == pytest.approx(record["val/loss"], abs=1e-5)


@pytest.mark.parametrize("name", callbacks.__all__)
def test_every_callback_works_under_a_stock_trainer(name, plain_task):
    callback = SUBCLASSES.get(name, getattr(callbacks, name))(**ARGUMENTS.get(name, {}))
    task = small_task(data := small_data())
    shows_progress = isinstance(callback, callbacks.ProgressBar)
    trainer = own_trainer(callback, **QUIET | {"enable_progress_bar": shows_progress})
    trainer.fit(task, data)
    assert (not torch.equal(flat(task), flat(plain_task))) == (name in CHANGE_THE_WEIGHTS)
    if name == "BasePredictionWriter":
        trainer.predict(task, data)
        assert task.written.shape[1] == 2
    trainer.save_checkpoint("final.ckpt")
    slices = torch.rand(2, 1, 32, 32)
    torch.testing.assert_close(covnet.load("final.ckpt")(slices), task.eval()(slices))


@pytest.mark.parametrize("name", ["EMAWeightAveraging", "StochasticWeightAveraging"])
def test_averaging_leaves_frozen_layers_and_selected_features_alone(name):
    model = {
        "model.backbone.trained_stages": 1,
        "model.branches.lbp.keep": 30,
        "model.branches.fixed": {"name": "test_resnet", "pretrained": False, "frozen": True},
    }
    plain = weights_of(covnet.train(TINY, UNTESTED, model) / "best.ckpt")
    setting = as_setting(name, **{"decay": 0.9} if "EMA" in name else {})
    averaged = weights_of(covnet.train(TINY, UNTESTED, model, setting) / "best.ckpt")
    fixed = [key for key in plain if any(s in key for s in ("_lbp.", "_fixed.", "model.layer1."))]
    assert len(fixed) > 20
    assert [key for key in fixed if not torch.equal(plain[key], averaged[key])] == []


class Failure(callbacks.Callback):
    epoch = None

    def on_train_epoch_start(self, trainer, module):
        if trainer.current_epoch == Failure.epoch:
            raise CovnetError("The job has died.")


@pytest.mark.parametrize(
    "name",
    ["EMAWeightAveraging", "StochasticWeightAveraging", "LearningRateFinder", "BatchSizeFinder"],
)
def test_a_run_with_a_callback_resumes_bit_for_bit(name, monkeypatch):
    is_rate = name == "LearningRateFinder"
    setting = as_setting(name, **{"num_training_steps": 15} if is_rate else {})
    failure = {"trainer.callbacks+": f"{__name__}.Failure"}
    settings = TINY, UNTESTED, setting, failure, {"trainer.max_epochs": 3, "data.batch_size": 5}
    whole = covnet.train(*settings, {"model.backbone": None})
    assert (read_history(whole / "last.ckpt")[0]["lr"] != 0.01) == is_rate
    with monkeypatch.context() as patch:
        patch.setattr(Failure, "epoch", 2)
        with pytest.raises(CovnetError, match="died"):
            covnet.train(*settings, {"model.backbone": None, "run_dir": "part"})
    entries = [*setting["trainer"]["callbacks"], failure["trainer.callbacks+"]]
    part = covnet.resume("part", {"trainer.callbacks": entries})
    for file in ("best.ckpt", "last.ckpt"):
        assert_same_weights(whole / file, part / file)


def test_stochastic_weight_averaging_outlasts_the_patience_and_is_in_the_methods():
    late = as_setting("StochasticWeightAveraging", swa_epoch_start=4)
    settings = {"model.optimizer": {"patience": 1, "lr": 0.3}, "trainer.max_epochs": 5}
    run = covnet.train(TINY, PLAIN, settings, late)
    assert "stochastic weight average" in (run / "paper/methods.txt").read_text()
    assert_same_weights(run / "best.ckpt", run / "last.ckpt")
    assert covnet.resume(run) == run


@pytest.mark.parametrize(
    ("name", "model", "reason"),
    [
        (
            "ModelPruning",
            {"backbone": BranchSpec("test_resnet", pretrained=False, frozen=True)},
            "frozen",
        ),
        ("BackboneFinetuning", {"backbone": None}, "with a backbone"),
        ("EMAWeightAveraging", {"backbone": None, "head": HeadSpec("logistic")}, "fitted once"),
    ],
)
def test_a_callback_that_cannot_work_is_refused_by_name(name, model, reason):
    task = small_task(data := small_data(), **model)
    with pytest.raises(CovnetError, match=f"{name} cannot be used here: .*{reason}"):
        own_trainer(getattr(callbacks, name)(**ARGUMENTS[name]), **QUIET).fit(task, data)


def test_the_monitor_shows_the_warm_up_without_wandb():
    monitor = as_setting("LearningRateMonitor", logging_interval="step")
    settings = {"model.optimizer.warmup": 2, "trainer.log_every_n_steps": 1}
    run = covnet.train(TINY, UNTESTED, settings, monitor)
    rates = pd.read_csv(run / "logs/version_0/metrics.csv")["lr-Adam"].dropna().tolist()
    assert rates == pytest.approx([0.01 * (step + 1) / len(rates) for step in range(len(rates))])


def test_the_tuner_sets_the_rate_and_the_batch_size():
    task = small_task(data := small_data(), backbone=None)
    before, trainer = flat(task), own_trainer(max_epochs=5, **QUIET)
    rate = Tuner(trainer).lr_find(task, datamodule=data, num_training=20).suggestion()
    size = Tuner(trainer).scale_batch_size(task, datamodule=data, steps_per_trial=1)
    assert size >= len(data.cohort.rows("train")) / 2
    assert torch.equal(flat(task), before)
    own_trainer(**QUIET).fit(task, data)
    assert [(record["lr"], record["epoch"]) for record in task.history] == [(rate, 0), (rate, 1)]


@pytest.mark.parametrize("length", [1, 2, 3])
def test_plateaus_are_those_of_torch(length):
    losses = (torch.rand(40, generator=torch.Generator().manual_seed(length)) + 1).tolist()
    optimizer = torch.optim.SGD([torch.zeros(1)], 1.0)
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "min", 0.9, length - 1)
    for done, loss in enumerate(losses, 1):
        scheduler.step(loss)
        count = plateaus([{"val/loss": value} for value in losses[:done]], length)
        assert 0.9**count == pytest.approx(optimizer.param_groups[0]["lr"])


def test_rare_validation_stops_only_after_one_that_was_no_better():
    trainer = {"max_epochs": 12, "check_val_every_n_epoch": 3, "limit_train_batches": 1}
    settings = {"trainer": trainer, "model.optimizer.patience": 1, "model.backbone": None}
    history = read_history(covnet.train(TINY, UNTESTED, settings) / "last.ckpt")
    losses = [record["val/loss"] for record in history if "val/loss" in record]
    assert len(history) == 12 or losses[-1] >= min(losses[:-1])


def test_a_validation_inside_an_epoch_keeps_its_own_weights():
    run = covnet.train(TINY, UNTESTED, {"trainer.val_check_interval": 1, "model.optimizer.lr": 0.1})
    best = min(record["val/loss"] for record in read_history(run / "last.ckpt"))
    assert validation_loss(run) == pytest.approx(best, abs=1e-5)


def test_a_checkpoint_restores_how_its_task_trains():
    settings = {
        "loss": Loss("focal", gamma=1),
        "optimizer": Optimization("sgd", lr=0.02, pretrained_lr=0.001, options={"dampening": 0.1}),
        "augmentation": Augmentation(rotation=(5, 9)),
        "balance": {"covid": 2},
    }
    task = small_task(data := small_data(), **settings)
    task.pretrained_parts = ["backbone"]
    (trainer := own_trainer(max_epochs=1, **QUIET)).fit(task, data)
    trainer.save_checkpoint("task.ckpt")
    again = Classifier.load_from_checkpoint("task.ckpt")
    again.seed = task.seed
    for one in (task, again):
        (trainer := own_trainer(max_epochs=1, **QUIET)).fit(one, small_data())
        assert [group["lr"] for group in trainer.optimizers[0].param_groups] == [0.02, 0.001]
    assert torch.equal(flat(again), flat(task))


@pytest.mark.parametrize("version", [1, 2, 3])
def test_an_earlier_format_takes_its_training_from_its_run(version):
    run = ROOT / f"tests/fixtures/format-{version}/run"
    shutil.copytree(run, "run")
    config = yaml.safe_load((run / "config.yaml").read_text())
    config["model"]["optimizer"]["name"] = "sgd"
    Path("run/config.yaml").write_text(yaml.safe_dump(config))
    assert Classifier.load_from_checkpoint("run/best.ckpt").optimization.name == "sgd"


def test_a_fitted_recipe_makes_no_trainer(monkeypatch):
    monkeypatch.setattr(Trainer, "fit", None)
    run = covnet.train(QUICKEST, {"data": TINY["data"]})
    assert sorted(path.name for path in run.glob("*.ckpt")) == ["best.ckpt"]
    assert covnet.evaluate(run)["slice"] == metrics_of(run)["slice"]


def test_lightnings_own_command_line_trains_a_task(tmp_path, monkeypatch):
    words = ["--model.classes=[non-covid,covid]", "--model.branches={hu: {}}", "--data.people=15"]
    words += ["--data.depth=1", "--trainer.max_epochs=1", "--model.loss.name=focal"]
    monkeypatch.setattr(sys, "argv", ["main.py", "fit", *words, "--seed_everything=false"])
    LightningCLI(Classifier, Phantoms)
    task = Classifier.load_from_checkpoint(next(tmp_path.rglob("*.ckpt")))
    assert task.loss_settings.name == "focal"
