"""A setting that is accepted has an effect, and the methods say what ran.

The tables below must name every setting that the parser knows, so a new one fails this file until
it is shown to change a result, or is listed with the reason why it cannot.
"""

import inspect
from dataclasses import fields
from functools import cache

import pandas as pd
import pytest
import torch
from pytorch_lightning import Trainer

import covnet
from covnet import CovnetError, registry
from covnet.config.merging import leaves
from covnet.config.recipes import catalogue
from covnet.config.settings import Settings
from covnet.data.augmentation import Augmentation
from covnet.models import BranchSpec, HeadSpec, WindowSpec
from covnet.storage.checkpoint import read_checkpoint
from covnet.storage.frozen import tensors_hash
from covnet.training import launch
from tests.cohorts import write_cohort
from tests.runs import TINY, TINY_UNET, phantom_hu, write_class_folders
from tests.scans import write_nifti

SMALL = {
    "data": {"name": "phantoms", "people": 20, "depth": 2, "canvas.size": 32, "batch_size": 8},
    "trainer": {"max_epochs": 1, "limit_test_batches": 0, "precision": "32-true"},
    "report": TINY["report"],
}
RESNET = {"name": "test_resnet", "pretrained": False}
HU = {"branches": {"hu": {}}}
MODELS = {
    "fc": {"model": HU | {"optimizer.lr": 0.05}, "trainer.max_epochs": 4},
    "sgd": {"model": HU | {"optimizer.name": "sgd"}},
    "step": {
        "model": HU | {"optimizer": {"schedule": "step", "every": 1}},
        "trainer.max_epochs": 3,
    },
    "grouped": {"model": HU, "data.group": "ward"},
    "focal": {"model": HU | {"loss.name": "focal"}},
    "window": {"model": HU | {"window": {}}},
    "cnn": {"model": {"backbone": RESNET}},
    "stages": {"model": {"backbone": RESNET | {"pooling": "stages", "mask": "auto"}}},
    "lungs": {"model": {"branches": {"hu": {"region": "lungs"}}}},
    "lbp": {"model": {"branches": {"lbp": {}, "hu": {}}, "head.kind": "logistic"}},
    "unet": TINY_UNET | {"data": SMALL["data"], "trainer.max_epochs": 1},
    "adaboost": {"model": HU | {"head": {"kind": "adaboost", "splits": 2}}},
} | {kind: {"model": HU | {"head.kind": kind}} for kind in ("svm", "knn")}

# The model in which a setting is tried, and a value that must change what that model learns.
CHANGE_THE_MODEL = {
    "seed_everything": ("fc", 1),
    "model.backbone": ("sgd", RESNET),
    "model.branches": ("sgd", {"lbp": {}}),
    "model.window": ("sgd", {"center": 0.5}),
    "model.window.center": ("window", 0.3),
    "model.window.width": ("window", 0.3),
    "model.augmentation": ("sgd", {"flip": 1}),
    "model.blank_lungs": ("sgd", True),
    "model.balance": ("sgd", {"covid": 3}),
    "model.specificity": ("sgd", 0.5),
    "model.fusion": ("sgd", "gated"),
    "model.pretrain": ("cnn", {"hidden": [4]}),
    "model.head.kind": ("svm", "linear_svm"),
    "model.head.hidden": ("sgd", [3]),
    "model.head.dropout": ("sgd", 0.1),
    "model.head.l2": ("sgd", 0.1),
    "model.head.c": ("svm", 0.1),
    "model.head.gamma": ("svm", 0.1),
    "model.head.neighbours": ("knn", 5),
    "model.head.trees": ("adaboost", 2),
    "model.head.splits": ("adaboost", 1),
    "model.head.rate": ("adaboost", 0.9),
    "model.head.tolerance": ("lbp", 100),
    "model.loss.name": ("sgd", "focal"),
    "model.loss.label_smoothing": ("sgd", 0.2),
    "model.loss.gamma": ("focal", 1),
    "model.loss.options": ("focal", {"gamma": 1}),
    "model.optimizer.name": ("sgd", "adamw"),
    "model.optimizer.lr": ("sgd", 0.1),
    "model.optimizer.window_lr": ("window", 0.1),
    "model.optimizer.weight_decay": ("sgd", 0.5),
    "model.optimizer.momentum": ("sgd", 0.1),
    "model.optimizer.schedule": ("fc", "cosine"),
    "model.optimizer.factor": ("step", 0.5),
    "model.optimizer.every": ("step", 2),
    "model.optimizer.patience": ("fc", 1),
    "model.optimizer.warmup": ("sgd", 1),
    "model.optimizer.options": ("sgd", {"dampening": 0.5}),
    "model.backbone.name": ("cnn", "test_efficientnet"),
    "model.backbone.options": ("cnn", {"drop_path_rate": 0.5}),
    "model.backbone.frozen": ("cnn", True),
    "model.backbone.trained_stages": ("cnn", 1),
    "model.backbone.pooling": ("cnn", "stages"),
    "model.backbone.stages": ("stages", [-1]),
    "model.backbone.lung_pooling": ("stages", True),
    "model.backbone.region": ("cnn", "lungs"),
    "model.backbone.size": ("cnn", 40),
    "model.backbone.scaling": ("cnn", "standard"),
    "model.backbone.weight": ("cnn", 0.1),
    "model.branches.hu.mask": ("lungs", "given"),
    "model.branches.lbp.keep": ("lbp", 5),
    "model.augment": ("unet", True),
    "model.unet.encoder": ("unet", "test_resnet"),
    "model.unet.depth": ("unet", 1),
    "model.unet.width": ("unet", 4),
    "model.unet.dropout": ("unet", 0.1),
    "data.views": ("sgd", 2),
    "data.batch_size": ("sgd", 4),
    "data.canvas.size": ("sgd", 40),
}
AUGMENTATIONS = {field.name: 0.5 for field in fields(Augmentation)}
PAPER = {"protocol": "published"}
# The data in which a setting is tried, any further settings, and a value that must change it.
CHANGE_THE_DATA = {
    "data.root": ("table", {}, "folders"),
    "data.protocol": ("table", {}, "published"),
    "data.fold": ("table", {}, 1),
    "data.folds": ("table", {}, 3),
    "data.group": ("table", {}, "ward"),
    "data.seed": ("table", {}, 1),
    "data.positive": ("table", {}, "normal"),
    "data.order": ("table", {}, ["covid", "normal"]),
    "data.rename": ("table", {}, {"normal": "healthy"}),
    "data.numbered_within": ("table", {}, "ward"),
    "data.labels": ("table", {}, "table/other.csv"),
    "data.target": ("table", {}, "outcome"),
    "data.columns": ("table", {}, {"patient": "family"}),
    "data.published.test": ("table", PAPER, 0.4),
    "data.published.val": ("table", PAPER, 0.4),
    "data.published.balanced": ("table", PAPER, True),
    "data.patient_folders": ("folders", {}, False),
    "data.canvas.fit": ("volumes", {}, "pad"),
    "data.reading.window": ("volumes", {}, [-1000, 0]),
    "data.open_lungs": ("volumes", {}, "all"),
    "data.slice_step": ("volumes", {}, 0),
    "data.people": (None, {}, 22),
    "data.depth": (None, {}, 3),
    "data.decoys": (None, {}, False),
}
ELSEWHERE = {
    "data.name": "the data above includes folders and phantoms",
    "task": "the models above include a U-Net",
    "test": "tests/workflows/test_train.py",
    "model.segmenter": "test_nobody_seen_is_tested.py",
    "model.backbone.weights": "test_nobody_seen_is_tested.py",
    "model.unet.weights": "tests/models/test_weights.py",
    "model.backbone.pretrained": "tests/test_pretrained.py",
    "model.unet.pretrained": "tests/segmentation/test_unet.py",
    "model.backbone.columns": "test_nothing_stale_is_used.py",
    "model.head.options": "tests/workflows/test_own_parts.py",
    "model.optimizer.pretrained_lr": "tests/training/test_callbacks.py",
    "model.optimizer.monitor": "tests/training/test_lightning.py",
    "data.reading.orientation": "tests/imaging/test_orientation.py",
    "data.skip_missing": "tests/workflows/test_labels.py",
    "data.match": "test_form_of_data.py",
    "data.binary": "tests/data/test_built_in.py",
    "data.sets": "tests/data/test_built_in.py",
    "report.audit": "tests/workflows/test_audit.py",
    "report.errors": "tests/workflows/test_audit.py",
    "report.subgroups": "tests/workflows/test_study.py",
}
CANNOT_CHANGE_A_RESULT = {
    "recipe": "It names the folder.",
    "run_dir": "It is the folder.",
    "model.compile": "It computes the same network faster.",
    "data.num_workers": "The batches depend on the seed and the step alone.",
    **dict.fromkeys(
        ("wandb.mode", "wandb.project", "wandb.entity", "wandb.name", "wandb.pictures"),
        "It says where and what is logged.",
    ),
    "trainer.sync_batchnorm": "Batch norm is always synchronised over GPUs.",
    "trainer.use_distributed_sampler": "covnet's loaders share each batch among the devices.",
    "trainer.enable_checkpointing": "A run needs its checkpoints for its test and for resuming.",
    "trainer.default_root_dir": "It holds the run's folder, which the Trainer then gets.",
}
SETTLED_BY_COVNET = {"accelerator", "devices", "precision", "callbacks", "logger", "plugins"}

IDLE = [
    ("svm", "model.head.dropout", 0.1),
    ("svm", "model.optimizer.lr", 0.1),
    ("svm", "model.loss.name", "focal"),
    ("svm", "model.augmentation", {}),
    ("svm", "model.compile", True),
    ("svm", "trainer.accumulate_grad_batches", 2),
    ("svm", "trainer.callbacks", ["EMAWeightAveraging"]),
    ("knn", "model.balance", False),
    ("fc", "model.head.trees", 3),
    ("fc", "model.loss.gamma", 1),
    ("fc", "model.optimizer.momentum", 0.5),
    ("fc", "model.optimizer.every", 1),
    ("fc", "model.optimizer.window_lr", 0.1),
    ("fc", "model.optimizer.pretrained_lr", 0.1),
    ("fc", "model.segmenter", "unet.yaml"),
    ("fc", "model.branches.hu.frozen", True),
    ("fc", "model.branches.hu.mask", "fuzzy"),
    ("fc", "model.branches.hu.pooling", "avg"),
    ("grouped", "data.folds", 3),
    ("fc", "data.published.test", 0.5),
    ("fc", "trainer.gradient_clip_algorithm", "value"),
    ("cnn", "model.backbone.stages", [1]),
]


def every_setting():
    keys = set()
    for name in registry.parts("dataset"):
        for task in ("classification", "segmentation"):
            data = {"name": name, "root": "x"} | ({"sets": {"a": {}}} if name == "merged" else {})
            keys |= {key for key, _ in leaves(Settings([{"task": task, "data": data}]).config)}
    optional = {"backbone": BranchSpec, "window": WindowSpec, "augmentation": Augmentation}
    keys |= {
        f"model.{key}.{field.name}" for key, kind in optional.items() for field in fields(kind)
    }
    return {key.removesuffix(".a") for key in keys}


def test_every_setting_is_covered():
    tried = [*CHANGE_THE_MODEL, *CHANGE_THE_DATA, *ELSEWHERE, *CANNOT_CHANGE_A_RESULT]
    covered = {
        key.replace("branches.hu", "backbone").replace("branches.lbp", "backbone") for key in tried
    }
    covered |= {f"model.augmentation.{name}" for name in AUGMENTATIONS}
    covered |= {f"trainer.{name}" for name in inspect.signature(Trainer).parameters}
    assert every_setting() ^ covered == set()
    assert {field.name for field in fields(HeadSpec)} <= {key.split(".")[-1] for key in covered}


@pytest.fixture(scope="module")
def learnt(tmp_path_factory):
    def train(model, change=()):
        folder = tmp_path_factory.mktemp("run")
        pretrained = {"model.unet.pretrained": False} if model == "unet" else {}
        covnet.train(
            SMALL, MODELS[model], pretrained, overrides={"run_dir": folder, **dict(change)}
        )
        checkpoint = read_checkpoint(max(folder.glob("*.ckpt")))
        return tensors_hash(checkpoint["state_dict"]), checkpoint["covnet"].get("decision")

    baseline = cache(train)
    return lambda model, **change: train(model, change) if change else baseline(model)


@pytest.mark.parametrize("key", CHANGE_THE_MODEL)
def test_a_setting_changes_the_model(key, learnt):
    model, value = CHANGE_THE_MODEL[key]
    after, before = learnt(model, **{key: value}), learnt(model)
    if key in ("model.specificity", "model.head.neighbours"):
        assert after[1]["slice_cuts"] != before[1]["slice_cuts"] or after[0] != before[0]
    else:
        assert after[0] != before[0]


def test_the_same_settings_give_the_same_model(learnt):
    assert learnt("fc", **{"data.num_workers": 0}) == learnt("fc")


@pytest.mark.parametrize("name", AUGMENTATIONS)
def test_a_setting_changes_the_augmentation(name):
    slices = torch.rand(16, 1, 16, 16, generator=torch.Generator().manual_seed(0))
    views = []
    for settings in ({}, {name: AUGMENTATIONS[name]}):
        torch.manual_seed(1)
        augment = Augmentation(**{"flip": 0.1} | settings).build()
        views.append(torch.cat([augment(slices, slices[:, :0])[0] for _ in range(3)]))
    assert not torch.equal(*views)


@pytest.fixture(scope="module")
def datasets(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    rows = [
        {
            "patient": f"MRN{70000 + n // 2}",
            "label": "covid" if n // 2 % 3 == 0 else "normal",
            "outcome": "covid" if n // 2 % 2 else "normal",
            "ward": "AB"[n % 4 // 2] if n < 56 else "AB"[n % 2],
            "family": f"F{n // 2 % 15}",
        }
        for n in range(60)
    ]
    table = pd.read_csv(write_cohort(folder / "table", rows) / "labels.csv")
    table[:50].to_csv(folder / "table/other.csv", index=False)
    write_class_folders(folder / "folders")
    for number in range(10):
        volume = phantom_hu(number, slices=3 if number else 80)[:, 4:-4]
        path = folder / "volumes" / ("normal", "covid")[number % 2] / f"{number}.nii"
        write_nifti(path, volume, spacing=(50.0 if number else 2.0, 5.0, 5.0))
    return folder


@pytest.mark.parametrize("key", CHANGE_THE_DATA)
def test_a_setting_changes_the_data(key, datasets, monkeypatch):
    monkeypatch.chdir(datasets)
    root, settings, value = CHANGE_THE_DATA[key]
    base = {"data": {"name": "folder", "root": root, **settings}} if root else {}
    if key == "data.numbered_within":
        base["data"]["numbered_within"] = "all"

    def served(change):
        cohort = Settings([SMALL, MODELS["sgd"], base], change).data.cohort
        return cohort.classes, cohort.table.to_csv(), cohort.layers([0]).sum()

    assert served({key: value}) != served({})


def test_the_trainers_settings_reach_lightning_as_they_are(tmp_path, monkeypatch):
    received = {}

    def stop(**options):
        received.update(options)
        raise CovnetError("The Trainer has its settings.")

    monkeypatch.setattr(launch, "Trainer", stop)
    with pytest.raises(CovnetError, match="has its settings"):
        covnet.train(SMALL, MODELS["sgd"], {"run_dir": str(tmp_path)})
    given = Settings([SMALL, MODELS["sgd"]]).trainer
    differing = {name for name, value in given.items() if received[name] != value}
    listed = {key.removeprefix("trainer.") for key in CANNOT_CHANGE_A_RESULT}
    assert differing <= listed | SETTLED_BY_COVNET | {"enable_progress_bar"}


@pytest.mark.parametrize("as_file", [False, True])
@pytest.mark.parametrize(("model", "key", "value"), IDLE)
def test_a_setting_without_effect_is_refused(model, key, value, as_file):
    layers, overrides = ([{key: value}], {}) if as_file else ([], {key: value})
    with pytest.raises(CovnetError, match=f"{key} would have no effect"):
        Settings([SMALL, MODELS[model], *layers], overrides)


@pytest.mark.parametrize("recipe", catalogue()[0])
def test_a_recipe_and_its_stored_run_have_no_such_setting(recipe):
    stored = Settings([recipe]).config
    assert Settings([stored]).config == stored


def test_a_later_file_may_make_earlier_settings_fall_away():
    fitted = Settings(["vgg16_hu.yaml", "frozen.yaml"], ["--model.head.kind=logistic"])
    assert Settings([fitted.config]).model["head"].kind == "logistic"


def test_the_last_stage_is_trained_after_a_frozen_recipe():
    backbone = Settings(["vgg16_hu.yaml", "frozen.yaml", "last_stage.yaml"]).model["backbone"]
    assert (backbone.frozen, backbone.trained_stages) == (False, 1)
    with pytest.raises(CovnetError, match="trained_stages would have no effect"):
        Settings(["flagship.yaml"], ["--model.backbone.trained_stages=1"])


@pytest.mark.parametrize("key", ["model.backbone", "model.branches.hu", "model.optimizer.patience"])
def test_a_sweep_passes_null_as_python_prints_it(key, monkeypatch):
    monkeypatch.setenv("WANDB_SWEEP_ID", "sweep")
    others = ["--model.optimizer.pretrained_lr=1e-4", f"--model.branches.lbp={ {'size': None} }"]
    first, second = (Settings(["vgg16_hu.yaml"], [f"--{key}={v}", *others]) for v in (None, "null"))
    assert first.config == second.config


@pytest.mark.parametrize(
    ("model", "change", "said", "unsaid"),
    [
        ("sgd", {"trainer.accumulate_grad_batches": 2}, "batches of 16 (gradients accum", "Adam"),
        ("sgd", {"trainer.gradient_clip_val": 0.5}, "clipped to a norm of 0.5", "pretrained"),
        ("sgd", {"trainer.limit_train_batches": 1}, "only 1 batch(es)", "augmented"),
        ("lbp", {}, "scale a branch's features down", "epochs without"),
        ("lbp", {"model.head.l2": 0.5}, "fixed at 0.5", "scale a branch"),
        ("knn", {}, "neighbours = 1", "class weights"),
        ("cnn", {"model.pretrain": {}, "model.head.kind": "svm"}, "first trained alone", "our own"),
    ],
)
def test_the_methods_say_what_ran(model, change, said, unsaid, tmp_path):
    overrides = change | {"trainer.limit_test_batches": None, "run_dir": tmp_path}
    text = (
        covnet.train(SMALL, MODELS[model], overrides=overrides) / "paper/methods.txt"
    ).read_text()
    assert (said in text, unsaid in text) == (True, False), text
