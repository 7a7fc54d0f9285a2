"""The modules under a stock Trainer, and Lightning's habits under covnet's."""

import copy
import json
import os
import subprocess
import sys

import pandas as pd
import pytest
import torch
from pytorch_lightning import Trainer
from pytorch_lightning.callbacks import ModelCheckpoint
from sklearn.metrics import roc_auc_score

import covnet
from covnet import CovnetError
from covnet.cli import main
from covnet.data.intake import Intake
from covnet.data.sets import CovidCT, Folder, MosMed, Phantoms, SarsCov2
from covnet.imaging import Canvas
from covnet.models import BranchSpec, HeadSpec
from covnet.segmentation import UNetSpec
from covnet.training import Classifier, Segmenter, SyncBatchNorm
from tests.runs import (
    ROOT,
    TINY,
    as_file,
    metrics_of,
    phantom_hu,
    write_built_in_sets,
    write_images,
)
from tests.scans import write_nifti

CANVAS = Canvas(32)
INTAKE = Intake(CANVAS)
SMALL = {"people": 15, "depth": 3, "canvas": CANVAS, "batch_size": 7}


@pytest.fixture(autouse=True)
def _in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_mosmed(root):
    files = [f"/studies/CT-{n % 4}/study_{n:04}.nii.gz" for n in range(20)]
    for seed, file in enumerate(files):
        write_nifti(root / file[1:], phantom_hu(seed, slices=2))
    registry = {"study_id": range(20), "category": [f[9:13] for f in files], "study_file": files}
    pd.DataFrame(registry).to_excel(root / "dataset_registry.xlsx", index=False)


@pytest.mark.parametrize("head", ["fc", "svm"])
@pytest.mark.parametrize("kind", [SarsCov2, CovidCT, MosMed])
def test_the_built_in_sets_run_under_a_stock_trainer(kind, head, tmp_path, monkeypatch):
    monkeypatch.setenv("COVNET_DATA", str(tmp_path))
    write_mosmed(tmp_path / "mosmed") if kind is MosMed else write_built_in_sets(tmp_path)
    data = kind(folds=3)
    model = Classifier(
        data.classes, branches={"hu": BranchSpec()}, head=HeadSpec(head), intake=INTAKE
    )
    best = ModelCheckpoint(monitor="val/auc", mode="max")
    trainer = Trainer(max_epochs=2, callbacks=[best])
    trainer.fit(model, data)
    (logged,) = trainer.test(model, data, ckpt_path="best")
    probabilities, rows = torch.cat(trainer.predict(model, data)), data.cohort.rows("test")
    truth = data.cohort.labels[rows]
    scores = probabilities[:, 1] if len(data.classes) == 2 else probabilities
    assert logged["test/auc"] == pytest.approx(roc_auc_score(truth, scores, multi_class="ovr"))
    calibration = model.model.decision.slices
    called = torch.tensor(calibration.inverse(probabilities.double().numpy()).argmax(1))
    assert logged["test/accuracy"] == pytest.approx((called == truth).float().mean())
    for loaded in (covnet.load, Classifier.load_from_checkpoint):
        logits = loaded(best.best_model_path).eval()(data.cohort.layers(rows))
        torch.testing.assert_close(logits.softmax(1), probabilities, atol=1e-4, rtol=0)


def test_a_unet_runs_under_a_stock_trainer():
    data, model = Phantoms(**SMALL), Segmenter(UNetSpec(depth=1, width=2), intake=INTAKE)
    trainer = Trainer(max_epochs=1)
    trainer.fit(model, data)
    assert set(trainer.test(model, data)[0]) == {"test/loss", "test/lung_dice", "test/lesion_dice"}
    assert torch.cat(trainer.predict(model, data)).shape == (9, 2, 32, 32)


def test_data_and_model_must_agree_on_the_canvas():
    data = Phantoms(**SMALL)
    with pytest.raises(CovnetError, match=r"canvas is.*intake=data.intake"):
        Trainer().fit(Classifier(data.classes, branches={"hu": BranchSpec()}), data)


@pytest.mark.skipif(os.cpu_count() < 2, reason="needs two cores")
def test_a_stock_ddp_strategy_scores_each_slice_once(tmp_path):
    script = """
import json, sys
from pytorch_lightning import Trainer
from covnet.data.sets import Phantoms
from covnet.imaging import Canvas
from covnet.models import BranchSpec
from covnet.training import Classifier

data = Phantoms(people=15, depth=3, canvas=Canvas(80), batch_size=4)
model = Classifier(data.classes, BranchSpec("small_cnn"), {"hu": BranchSpec()}, intake=data.intake)
trainer = Trainer(max_epochs=2, accelerator="cpu", devices=2, strategy="ddp")
trainer.fit(model, data)
(logged,) = trainer.test(model, data)
trainer.predict(model, data)
trainer.save_checkpoint("model.ckpt")
if trainer.is_global_zero:
    json.dump(logged, open("logged.json", "w"))
trainer.strategy.barrier()
"""
    (tmp_path / "script.py").write_text(script)
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    subprocess.run([sys.executable, "script.py"], env=environment, check=True, timeout=600)
    data = Phantoms(people=15, depth=3, canvas=Canvas(80), batch_size=4)
    (alone,) = Trainer(devices=1).test(Classifier.load_from_checkpoint("model.ckpt"), data)
    assert json.loads((tmp_path / "logged.json").read_text()) == pytest.approx(alone, abs=1e-5)


def test_a_cohort_cannot_be_changed_and_its_batches_carry_the_users_columns(tmp_path):
    rows = ["path,label,patient,Age"]
    for person in range(10):
        write_images(tmp_path / "in", person, [f"{person}.png"])
        rows.append(f"{person}.png,{'covid' if person % 2 else 'normal'},P{person},0{person}Y")
    (tmp_path / "in/labels.csv").write_text("\n".join(rows))
    data = Folder(root=str(tmp_path / "in"), canvas=CANVAS)
    table = data.cohort.table
    table["label"] = "other"
    assert set(data.cohort.table["label"]) == {"covid", "normal"}
    with pytest.raises(AttributeError):
        data.cohort.classes = ()
    batch = next(iter(data.test_dataloader()))
    assert batch.columns["Age"].tolist() == [f"0{row}Y" for row in batch.rows]


@pytest.mark.parametrize("name", ["densenet121", "test_efficientnet"])
def test_synchronising_batch_norm_keeps_the_features(name, tmp_path):
    model = Classifier(["a", "b"], BranchSpec(name, pretrained=False), intake=INTAKE).eval()
    slices = torch.rand(2, 1, 32, 32)
    synced = SyncBatchNorm().apply(copy.deepcopy(model))
    assert any(isinstance(layer, torch.nn.SyncBatchNorm) for layer in synced.modules())
    features = [m.model.network.extract(slices, ["backbone"]) for m in (model, synced)]
    torch.testing.assert_close(*features, rtol=0, atol=0)
    with pytest.raises(CovnetError, match="SyncBatchNorm"):
        torch.nn.SyncBatchNorm.convert_sync_batchnorm(model).on_fit_start()


def history_of(run):
    return torch.load(run / "last.ckpt", weights_only=True)["history"]


def test_gradients_are_clipped_in_mixed_precision(tmp_path):
    mixed = {"trainer.precision": "bf16-mixed", "run_dir": tmp_path / "run"}
    run = covnet.train(TINY, overrides=mixed)
    covnet.resume(run, {"trainer.gradient_clip_val": 1e-12, "trainer.max_epochs": 3})
    assert len(history_of(run)) == 3


def test_overfit_batches_repeats_one_batch(tmp_path):
    settings = {"model": {"augmentation": None, "head.dropout": 0, "optimizer.lr": 0.02}}
    overrides = {
        "trainer.overfit_batches": 1,
        "trainer.max_epochs": 10,
        "run_dir": tmp_path / "run",
    }
    losses = [
        r["train/loss"] for r in history_of(covnet.train(TINY, settings, overrides=overrides))
    ]
    assert losses[-1] < losses[0] / 5


def test_limit_test_batches_is_followed_and_shown(tmp_path):
    run = covnet.train(TINY, overrides=["--trainer.limit_test_batches=1", "--run_dir=run"])
    assert metrics_of(run)["counts"]["slices"] == 7
    assert "left 2 test slices unscored" in (run / "report.html").read_text()


@pytest.mark.parametrize("model", [{}, {"model.pretrain": {}, "model.head.kind": "svm"}])
def test_fast_dev_run_writes_no_results(model):
    run = covnet.train(TINY, model, overrides=["--trainer.fast_dev_run=true"])
    assert not {"metrics.json", "report.html", "best.ckpt"} & {path.name for path in run.iterdir()}


def test_the_monitored_metric_picks_the_best_epoch():
    settings = {"model.optimizer": {"monitor": "val/auc", "lr": 0.05}, "trainer.max_epochs": 6}
    run = covnet.train(TINY, settings)
    aucs = [record["val/auc"] for record in history_of(run)]
    assert aucs[metrics_of(run)["best_epoch"] - 1] == max(aucs)


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("--ckpt_path=last.ckpt", "--resume RUN"),
        ("--lr_scheduler=StepLR", "--model.optimizer.schedule"),
        ("--optimizer.lr=0.1", "--model.optimizer.lr"),
        ("test", "covnet evaluate"),
        ("--model.optimizer.monitor=auc", "val/auc"),
    ],
)
def test_lightnings_arguments_name_their_equivalents(argument, message, tmp_path, capsys):
    assert main(["train", argument, "--config", as_file(TINY, tmp_path)]) == 1
    assert message in capsys.readouterr().err


def test_a_missing_tensorboard_gives_a_message(tmp_path, capsys, monkeypatch):
    for name in ("_TENSORBOARD_AVAILABLE", "_TENSORBOARDX_AVAILABLE"):
        monkeypatch.setattr(f"lightning_fabric.loggers.tensorboard.{name}", False)
    logger = ["--trainer.logger=TensorBoardLogger", "--trainer.logger.save_dir=logs"]
    assert main(["train", "--config", as_file(TINY, tmp_path), *logger]) == 1
    assert "tensorboard" in capsys.readouterr().err


def test_fit_is_accepted_and_a_log_gets_a_line_for_each_epoch(tmp_path, capsys):
    assert main(["train", "fit", "--config", as_file(TINY, tmp_path)]) == 0
    shown = "".join(capsys.readouterr())
    assert (shown.count("Epoch "), "\r" in shown) == (2, False)
